#include <algorithm>

#include <lockstep/autograd/ops/support.h>
#include <lockstep/nn/core/module_access.h>
#include <lockstep/reducer/collectives.h>
#include <lockstep/reducer/sync_batch_norm.h>

namespace lockstep::nn {
namespace {

using detail::per_channel;

struct Statistics {
  Tensor mean;
  Tensor squares;  ///< The sum of squared deviations from it.
  double count;
};

/// The statistics of each channel, in float64, by Chan's parallel algorithm. One all-gather is
/// enough, since each rank's squares about its own mean give those about the common one.
Statistics statistics_of_all(const Tensor& x, const Group& group) {
  Shape others;
  for (int dim = 0; dim < x.dim(); ++dim) others.push_back(dim);
  others = others.erased(1);
  const std::int64_t own_count = x.shape().erased(1).numel();
  const Tensor own_mean = x.sum(others) / std::max<std::int64_t>(own_count, 1);
  const Tensor own_squares = (x - per_channel(own_mean, x)).pow(2).sum(others);
  const Tensor own_counts =
      full(own_mean.shape(), static_cast<double>(own_count), {Dtype::float64, x.device()});

  const Tensor table = all_gather(stack({own_mean, own_squares, own_counts}).unsqueeze(0), group);
  const Tensor means = table.select(1, 0);
  const Tensor counts = table.select(1, 2).detach();
  const auto count = counts.select(1, 0).sum().item<double>();
  const Tensor mean = (means * counts).sum(0) / std::max(count, 1.0);
  return {mean, (table.select(1, 1) + counts * (means - mean).pow(2)).sum(0), count};
}

}  // namespace

SyncBatchNorm::SyncBatchNorm(std::int64_t channels, Group ranks, double epsilon, double update_rate)
    : BatchNorm(channels, epsilon, update_rate), group(std::move(ranks)) {}

Tensor SyncBatchNorm::forward(const Tensor& given_input) {
  const Tensor input = detail::autocast_up(given_input);
  if (!is_training() || group.size() == 1) return BatchNorm::forward(input);
  constexpr const char* op = "SyncBatchNorm";
  detail::ModuleAccess::require_wrapped_members(op, *this);
  detail::require_same_float(op, input, {weight});
  if (input.dim() < 2 || input.size(1) != running_mean.size(0)) {
    detail::fail("{}: the input has shape {}, not [n, {}, ...]", op, input.shape(),
                 running_mean.size(0));
  }
  const Tensor x = detail::widened(input);
  const auto [mean, squares, count] = statistics_of_all(x, group);
  if (count == 1) detail::fail("{}: training needs more than one value for each channel", op);
  num_batches_tracked.add_(1);
  if (count > 0) {
    running_mean.lerp_(mean.detach(), momentum);
    running_var.lerp_(squares.detach() / (count - 1), momentum);
  }
  const Tensor scale = rsqrt(squares / std::max(count, 1.0) + eps).to(x.dtype()) * weight;
  const Tensor centred = x - per_channel(mean.to(x.dtype()), x);
  return (centred * per_channel(scale, x) + per_channel(bias, x)).to(input.dtype());
}

}  // namespace lockstep::nn
