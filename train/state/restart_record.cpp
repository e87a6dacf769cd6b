#include <fstream>
#include <optional>
#include <string>

#include <lockstep/array/core/format.h>
#include <lockstep/base/environment.h>
#include <lockstep/base/file.h>
#include <lockstep/train/state/restart_record.h>

namespace lockstep::detail {
namespace {

constexpr std::int64_t no_saved_step = -1;

/// It goes by the path as the program gave it, since each machine has its own working directory.
std::optional<std::filesystem::path> record_file_for(const std::filesystem::path& folder) {
  const std::optional<std::string> job_folder = environment_text("LOCKSTEP_JOB_FOLDER");
  if (!job_folder) return std::nullopt;
  return std::filesystem::path(*job_folder) / fmt::format("saved-{:x}", hash_value(folder));
}

std::int64_t restart_count() {
  return static_cast<std::int64_t>(environment_number("LOCKSTEP_RESTART_COUNT").value_or(0));
}

std::int64_t step_saved_before_restart(const std::filesystem::path& folder) {
  const auto file = record_file_for(folder);
  std::int64_t restarts = 0;
  std::int64_t step = 0;
  if (!file || !(std::ifstream(*file) >> restarts >> step)) return no_saved_step;
  // Between two restarts a program may empty a folder and use it again.
  return restarts < restart_count() ? step : no_saved_step;
}

}  // namespace

void record_saved_step(const std::filesystem::path& folder, std::int64_t step) {
  const auto file = record_file_for(folder);
  try {
    if (file) save_text(*file, fmt::format("{} {}\n", restart_count(), step));
  } catch (const Error& error) {
    warn(fmt::format("a restart will not notice if the saved states are lost: {}", error.what()));
  }
}

void refuse_lost_states(const std::filesystem::path& folder, const Group& group) {
  std::int64_t step = step_saved_before_restart(folder);
  group.all_reduce(Array::wrap(&step, {}, Dtype::int64), ReduceOp::max);
  if (step == no_saved_step) return;
  fail(
      "{}: this job had saved step {} there before it restarted, but rank 0 now finds no state. "
      "The "
      "folder was removed, or is on another machine's disk; bring it back and start the job again",
      folder.string(), step);
}

}  // namespace lockstep::detail
