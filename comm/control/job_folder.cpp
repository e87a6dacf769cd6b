#include <fcntl.h>
#include <sys/file.h>

#include <cerrno>

#include <lockstep/base/environment.h>
#include <lockstep/comm/control/job_folder.h>

namespace lockstep::detail::control {

std::optional<JobFolder> JobFolder::from_environment() {
  const std::optional<std::string> path = environment_text("LOCKSTEP_JOB_FOLDER");
  return path ? std::optional(JobFolder{*path}) : std::nullopt;
}

int world_number() {
  return static_cast<int>(environment_number("LOCKSTEP_RESTART_COUNT").value_or(0));
}

Descriptor touch(const std::filesystem::path& file) {
  return Descriptor(open(file.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600));
}

bool is_locked(const std::filesystem::path& file) {
  return flock(touch(file).number(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
}

}  // namespace lockstep::detail::control
