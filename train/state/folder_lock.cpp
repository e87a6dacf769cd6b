#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <condition_variable>
#include <fstream>
#include <mutex>
#include <random>

#include <lockstep/base/environment.h>
#include <lockstep/base/polling.h>
#include <lockstep/train/state/folder_lock.h>

namespace lockstep::detail {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view workshop_prefix = ".lockstep-unfinished";
constexpr Seconds pause_between_beats{0.5};
/// A job that has just been killed takes a moment to go.
constexpr Seconds time_to_release{2};

Descriptor open_lock(const fs::path& path) {
  Descriptor lock(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
  if (!lock.is_open()) fail_with_errno("write");
  return lock;
}

/// The system releases the lock when the process ends, however it does.
bool try_to_lock(const Descriptor& lock, const fs::path& path) {
  if (flock(lock.number(), LOCK_EX | LOCK_NB) == 0) return true;
  if (errno == EWOULDBLOCK) return false;
  if (errno != ENOLCK && errno != ENOSYS && errno != EOPNOTSUPP) fail_with_errno("lock");
  warn(fmt::format("{}: this file system has no locks, so make sure that no other job uses it",
                   path.parent_path().string()));
  return true;
}

/// Opens it anew, since only then does NFS show another machine's writes.
std::string latest_beat(const fs::path& path) {
  std::string beat;
  std::ifstream(path) >> beat;
  return beat;
}

void beat_until(const std::stop_token& stop, const Descriptor& lock) {
  std::mutex mutex;
  std::unique_lock held(mutex);
  std::condition_variable_any never;
  for (std::uint64_t count = 0; !stop.stop_requested(); ++count) {
    const std::string beat = fmt::format("{:020}\n", count);
    if (pwrite(lock.number(), beat.data(), beat.size(), 0) > 0) {
      // Sends it to a file server, without waiting for a disk.
      sync_file_range(lock.number(), 0, 0, SYNC_FILE_RANGE_WRITE);
    }
    never.wait_for(held, stop, pause_between_beats, [] { return false; });
  }
}

Descriptor take_lock(const fs::path& path) {
  const Seconds timeout(environment_number("LOCKSTEP_HEARTBEAT_TIMEOUT").value_or(20));
  const std::string first_beat = latest_beat(path);
  const Stopwatch waiting;
  bool has_warned = false;
  while (true) {
    if (Descriptor lock = open_lock(path); try_to_lock(lock, path)) return lock;
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    if (waiting.elapsed() < time_to_release) continue;
    if (timeout.count() == 0 || latest_beat(path) != first_beat) {
      fail("another job is using this folder");
    }
    if (!std::exchange(has_warned, true)) {
      warn(fmt::format("{}: the job that holds this folder is silent, and loses it after {} s",
                       path.parent_path().string(), std::max(timeout, time_to_release).count()));
    }
    if (waiting.elapsed() > timeout && unlink(path.c_str()) != 0) fail_with_errno("lock");
  }
}

void remove_other_workshops(const fs::path& own) {
  for (const fs::directory_entry& entry : fs::directory_iterator(own.parent_path())) {
    const fs::path name = entry.path().filename();
    if (name == own.filename() || !name.string().starts_with(workshop_prefix)) continue;
    // Moved away first, or its owner might give a state that is half removed its name.
    std::error_code problem;
    fs::rename(entry.path(), own / name, problem);
    if (problem)
      warn(fmt::format("{}: cannot remove: {}", entry.path().string(), problem.message()));
    fs::remove_all(own / name, problem);
  }
}

}  // namespace

FolderLock::FolderLock(const fs::path& folder)
    : lock_(take_lock(folder / "lock")),
      workshop_(folder / fmt::format("{}-{:08x}", workshop_prefix, std::random_device()())),
      pulse_([this](const std::stop_token& stop) { beat_until(stop, lock_); }) {
  std::error_code problem;
  fs::create_directory(workshop_, problem);
  if (problem) fail("cannot write: {}", problem.message());
  remove_other_workshops(workshop_);
}

FolderLock::~FolderLock() {
  std::error_code ignored;  // The next job removes it.
  fs::remove_all(workshop_, ignored);
}

bool FolderLock::is_lost() const {
  std::error_code ignored;
  return !fs::exists(workshop_, ignored) && fs::exists(workshop_.parent_path() / "lock", ignored);
}

}  // namespace lockstep::detail
