#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <utility>
#include <vector>

#include <lockstep/train/logging/tally.h>

namespace lockstep::detail {
namespace {

double seconds_since_epoch() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

}  // namespace

RestartTally::RestartTally(const Group& group, const std::filesystem::path& folder,
                           std::int64_t first_step) {
  const int world = control::world_number();
  Figures own;
  if (job_ && group.local_rank() == 0) {
    file_ = control::touch(job_->path / fmt::format("tally-{:x}", hash_value(folder)));
    // A program may make one run after another with the same folder.
    if (pread(file_.number(), &own, sizeof own, 0) != sizeof own || own.world == world) own = {};
  }
  std::vector<Figures> all(group.size());
  constexpr std::int64_t fields = sizeof own / sizeof(double);
  Array::wrap(all.data(), {group.size() * fields}, Dtype::float64)
      .copy_(group.all_gather(Array::wrap(&own, {fields}, Dtype::float64)));
  figures_ = std::ranges::max(all);

  latest_ = seconds_since_epoch();
  const auto resumed = static_cast<double>(first_step);
  if (figures_.world < 0) figures_ = {.steps = resumed, .began = latest_};
  figures_.steps_redone += std::max(figures_.steps + figures_.in_flight - resumed, 0.0);
  // Lost steps were of no use. A survivor may also have finished one more than was counted here.
  const double kept = std::max(figures_.steps_timed + resumed - figures_.steps, 0.0);
  if (figures_.steps_timed > 0) figures_.useful_seconds *= kept / figures_.steps_timed;
  figures_.steps_timed = kept;
  figures_.steps = resumed;
  figures_.world = world;
  advance(0, 0);
}

void RestartTally::advance(double steps, double in_flight) {
  const double before = std::exchange(latest_, seconds_since_epoch());
  figures_.useful_seconds += latest_ - before;
  figures_.steps += steps;
  figures_.steps_timed += steps;
  figures_.in_flight = in_flight;
  const Figures record = figures_;
  if (file_.is_open()) std::ignore = pwrite(file_.number(), &record, sizeof record, 0);
}

void RestartTally::end_step() {
  advance(1, 0);
  if (job_ && !std::exchange(has_trained_, true)) control::touch(job_->trained());
}

RestartCosts RestartTally::costs() const {
  const bool has_restarted = figures_.world > 0 && latest_ > figures_.began;
  return {static_cast<int>(figures_.world), static_cast<std::int64_t>(figures_.steps_redone),
          has_restarted ? std::min(figures_.useful_seconds / (latest_ - figures_.began), 1.0) : 1};
}

}  // namespace lockstep::detail
