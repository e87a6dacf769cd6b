#include <cmath>
#include <numbers>

#include <lockstep/array/backend/draw.h>
#include <lockstep/array/core/format.h>
#include <lockstep/autograd/engine/tensor_impl.h>
#include <lockstep/nn/init.h>

namespace lockstep::nn::init {
namespace {

using detail::Distribution;

Tensor draw_into(const Tensor& tensor, const Distribution& distribution,
                 const Generator& generator) {
  detail::array_of(tensor).copy_(detail::random_array(distribution, tensor.shape(), tensor.dtype(),
                                                      tensor.device(), generator));
  return tensor;
}

Tensor uniform_of_deviation(const Tensor& tensor, double deviation, const Generator& generator) {
  const double bound = std::numbers::sqrt3 * deviation;
  return uniform_(tensor, -bound, bound, generator);
}

/// The fan-in for `dim` 0, and the fan-out for `dim` 1.
double fan(const Tensor& weight, std::size_t dim) {
  if (weight.dim() < 2) detail::fail("init: shape {} has no fan-in and fan-out", weight.shape());
  return static_cast<double>(weight.shape().erased(dim).numel());
}

double xavier_deviation(const Tensor& weight, double gain) {
  return gain * std::sqrt(2 / (fan(weight, 0) + fan(weight, 1)));
}

double kaiming_deviation(const Tensor& weight, double slope) {
  return std::sqrt(2 / (1 + slope * slope) / fan(weight, 0));
}

}  // namespace

Tensor constant_(const Tensor& tensor, double value) {
  detail::array_of(tensor).fill_(value);
  return tensor;
}

Tensor uniform_(const Tensor& tensor, double low, double high, const Generator& generator) {
  if (!(low <= high)) detail::fail("uniform_: there is no number from {} up to {}", low, high);
  return draw_into(tensor, {Distribution::Kind::uniform, low, high}, generator);
}

Tensor normal_(const Tensor& tensor, double mean, double deviation, const Generator& generator) {
  if (!(deviation >= 0))
    detail::fail("normal_: the deviation must be at least 0, not {}", deviation);
  return draw_into(tensor, {Distribution::Kind::normal, mean, deviation}, generator);
}

Tensor xavier_uniform_(const Tensor& weight, double gain, const Generator& generator) {
  return uniform_of_deviation(weight, xavier_deviation(weight, gain), generator);
}

Tensor xavier_normal_(const Tensor& weight, double gain, const Generator& generator) {
  return normal_(weight, 0, xavier_deviation(weight, gain), generator);
}

Tensor kaiming_uniform_(const Tensor& weight, double negative_slope, const Generator& generator) {
  return uniform_of_deviation(weight, kaiming_deviation(weight, negative_slope), generator);
}

Tensor kaiming_normal_(const Tensor& weight, double negative_slope, const Generator& generator) {
  return normal_(weight, 0, kaiming_deviation(weight, negative_slope), generator);
}

}  // namespace lockstep::nn::init
