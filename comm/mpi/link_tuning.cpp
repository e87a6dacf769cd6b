#include <algorithm>

#include <lockstep/comm/mpi/link.h>
#include <lockstep/comm/mpi/link_tuning.h>
#include <lockstep/comm/mpi/tree_reduction.h>
#include <lockstep/comm/shm/node_group.h>

namespace lockstep::detail {

LinkTuning choose_tuning(const LinkTrial& seconds_of) {
  constexpr double slow_bytes_per_second = 300e6;
  constexpr std::size_t longest_trial = 8 << 20;
  LinkTuning tuning{.is_settled = true};
  // A shaped link lets a short burst through at full speed, so a second trial is longer.
  for (const std::size_t bytes : {256 << 10, 2 << 20}) {
    const double rate = static_cast<double>(bytes) / seconds_of(bytes, tuning.message_bytes);
    if (rate < slow_bytes_per_second) return tuning;
  }
  double fastest = seconds_of(longest_trial, tuning.message_bytes);
  for (const std::size_t message_bytes : {256 << 10, 1 << 20}) {
    constexpr double clear_gain = 0.95;
    const double seconds = seconds_of(longest_trial, message_bytes);
    if (seconds > clear_gain * fastest) continue;
    fastest = seconds;
    tuning.message_bytes = message_bytes;
  }
  // A rendezvous needs a poll or two for each message.
  const Seconds each_message(fastest * static_cast<double>(tuning.message_bytes) / longest_trial);
  tuning.longest_sleep = std::clamp(each_message, Seconds(20e-6), usual_sleep);
  return tuning;
}

void measure_and_tune(MpiLink& link, const NodeGroup& node) {
  const bool is_in_rail = node.index() < node.rail_count();
  link.tune(choose_tuning([&](std::size_t bytes, std::size_t message_bytes) {
    link.tune({message_bytes, Seconds(0)});
    const auto length = static_cast<std::int64_t>(is_in_rail ? bytes / sizeof(float) : 0);
    const RailSlice zeros{Array::zeros({length}), {Dtype::float32, ReduceOp::sum}};
    double fastest = Seconds::max().count();
    for (int attempt = 0; attempt < 3; ++attempt) {  // The first may also open connections.
      const Stopwatch stopwatch;
      tree_all_reduce(link, node, {&zeros, 1});
      fastest =
          std::min(fastest, std::ranges::max(all_gather_values(link, stopwatch.elapsed().count())));
    }
    return fastest;
  }));
}

}  // namespace lockstep::detail
