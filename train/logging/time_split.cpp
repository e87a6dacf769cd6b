#include <fmt/core.h>

#include <algorithm>
#include <numeric>
#include <vector>

#include <lockstep/train/logging/time_split.h>

namespace lockstep::detail {
namespace {

double mean_of(std::span<const double> values) {
  return std::reduce(values.begin(), values.end()) / static_cast<double>(values.size());
}

}  // namespace

TimeSplit split_time(const Group& group, std::span<const double> seconds,
                     std::span<const double> held_up) {
  const auto of_each_rank = [&](double own) {
    return group.all_gather(Array::wrap(&own, {1}, Dtype::float64)).to_vector<double>();
  };
  std::vector<double> least(held_up.begin(), held_up.end());
  group.all_reduce(Array::wrap(least.data(), {std::ssize(least)}, Dtype::float64), ReduceOp::min);
  const std::vector<double> ranks_held_up = of_each_rank(mean_of(held_up));
  return {.compute = mean_of(of_each_rank(mean_of(seconds))) - mean_of(ranks_held_up),
          .communication = mean_of(least),
          .waiting = std::max(0.0, mean_of(ranks_held_up) - mean_of(least)),
          .slowest_rank =
              static_cast<int>(std::ranges::min_element(ranks_held_up) - ranks_held_up.begin())};
}

std::string to_string(const TimeSplit& split) {
  const double whole = split.compute + split.communication + split.waiting;
  return fmt::format(
      "a step took {:.1f} ms: {:.0f}% compute, {:.0f}% exposed communication, {:.0f}% waiting for "
      "the slowest rank (on the whole, rank {})",
      1000 * whole, 100 * split.compute / whole, 100 * split.communication / whole,
      100 * split.waiting / whole, split.slowest_rank);
}

}  // namespace lockstep::detail
