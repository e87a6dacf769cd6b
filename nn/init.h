// Initialisers. Each fills a tensor in place, records nothing, and returns it.
#pragma once

#include <lockstep/array/random.h>
#include <lockstep/autograd/tensor.h>

namespace lockstep::nn::init {

Tensor constant_(const Tensor&, double value);
Tensor uniform_(const Tensor&, double low = 0, double high = 1,
                const Generator& = default_generator());
Tensor normal_(const Tensor&, double mean = 0, double deviation = 1,
               const Generator& = default_generator());

// For weights [out, in, ...].
Tensor xavier_uniform_(const Tensor&, double gain = 1, const Generator& = default_generator());
Tensor xavier_normal_(const Tensor&, double gain = 1, const Generator& = default_generator());
/// For a layer before a leaky ReLU of that slope.
Tensor kaiming_uniform_(const Tensor&, double negative_slope = 0,
                        const Generator& = default_generator());
Tensor kaiming_normal_(const Tensor&, double negative_slope = 0,
                       const Generator& = default_generator());

}  // namespace lockstep::nn::init
