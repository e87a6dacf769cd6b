// Splits a tensor over the devices of one process, and joins it again. Each is the other's
// backward.
#pragma once

#include <cstdint>
#include <vector>

#include <lockstep/autograd/tensor.h>

namespace lockstep {

/// One part for each device. As in PyTorch, all but the last have the length / devices, rounded up,
/// and a device for which nothing is left gets no part.
Tensors scatter(const Tensor&, const std::vector<Device>&, int dim = 0);

/// One part for each device, of these lengths.
Tensors scatter_with_sizes(const Tensor&, const std::vector<Device>&,
                           const std::vector<std::int64_t>& sizes, int dim = 0);

/// The parts, joined on one device. Scalars are joined into a vector.
Tensor gather(const Tensors&, Device, int dim = 0);

}  // namespace lockstep
