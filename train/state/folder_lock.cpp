#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <condition_variable>
#include <filesystem>
#include <fstream>
#include <functional>
#include <mutex>
#include <random>
#include <string>
#include <thread>
#include <tuple>
#include <utility>

#include <lockstep/base/environment.h>
#include <lockstep/base/file.h>
#include <lockstep/base/polling.h>
#include <lockstep/comm/control/job_folder.h>
#include <lockstep/comm/control/network.h>
#include <lockstep/train/state/folder_lock.h>

namespace lockstep::detail {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view staging_prefix = ".lockstep-unfinished";
constexpr Seconds pause_between_beats{0.5};
/// A job that has just been killed takes a moment to go.
constexpr Seconds time_to_release{2};

Descriptor open_lock(const fs::path& path) {
  Descriptor lock(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
  if (!lock.is_open()) fail_with_errno("write");
  return lock;
}

enum class Locking : std::uint8_t { refused, unsupported, granted };

Locking outcome_of(int result) {
  constexpr int not_supported_by_kernel = 524;  // ENOTSUPP, which Cray's DVS lets out.
  if (result == 0) return Locking::granted;
  if (errno == EWOULDBLOCK || errno == EACCES) return Locking::refused;
  constexpr std::array lacks{ENOLCK, ENOSYS, EOPNOTSUPP, EINVAL, not_supported_by_kernel};
  if (std::ranges::count(lacks, errno) == 0) fail_with_errno("lock");
  return Locking::unsupported;
}

/// The system releases the locks when the process ends, however it does. Only fcntl() reaches other
/// machines on GPFS and DVS, and only flock() is known to the first release.
Locking try_to_lock(const Descriptor& lock) {
  struct flock whole_file{.l_type = F_WRLCK, .l_whence = SEEK_SET};
  const Locking by_fcntl = outcome_of(fcntl(lock.number(), F_OFD_SETLK, &whole_file));
  if (by_fcntl == Locking::refused) return by_fcntl;
  const Locking by_flock = outcome_of(flock(lock.number(), LOCK_EX | LOCK_NB));
  return by_flock == Locking::unsupported ? by_fcntl : by_flock;
}

/// It ends each heartbeat, since a lock may say nothing of a holder on another machine.
std::string machine_mark() {
  return fmt::format("@{:016x}", std::hash<std::string>()(control::host_name()));
}

/// Opens the file anew, since only then does NFS show another machine's writes.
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
    const std::string beat = fmt::format("{:020}{}\n", count, machine_mark());
    if (pwrite(lock.number(), beat.data(), beat.size(), 0) > 0) {
      // Sends the beat to a file server, without waiting for a disk.
      sync_file_range(lock.number(), 0, 0, SYNC_FILE_RANGE_WRITE);
    }
    never.wait_for(held, stop, pause_between_beats, [] { return false; });
  }
  std::ignore = ftruncate(lock.number(), 0);  // The next job then need not wait for a beat.
}

Descriptor take_lock(const fs::path& path) {
  const Seconds timeout(environment_number("LOCKSTEP_HEARTBEAT_TIMEOUT").value_or(20));
  const std::string first_beat = latest_beat(path);
  std::string beat = first_beat;
  const Stopwatch waiting;
  Stopwatch silence;
  bool has_warned = false;
  while (true) {
    Descriptor lock = open_lock(path);
    const Locking locking = try_to_lock(lock);
    if (std::string latest = latest_beat(path); latest != beat) {
      beat = std::move(latest);
      silence = {};
    }
    const bool lock_has_shown_it = locking == Locking::granted && beat.ends_with(machine_mark());
    if (locking != Locking::refused &&
        (beat.empty() || lock_has_shown_it || silence.elapsed() > time_to_release)) {
      return lock;
    }
    lock = Descriptor();
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    if (waiting.elapsed() < time_to_release) continue;
    if (locking != Locking::refused && silence.elapsed() > 2 * pause_between_beats) continue;
    // The ranks of the last world may have been cut off, and take as long to notice as the rest
    // did.
    if (control::world_number() > 0 && waiting.elapsed() < timeout) continue;
    if (timeout.count() == 0 || beat != first_beat) {
      fail("another job is using this folder");
    }
    if (!std::exchange(has_warned, true)) {
      warn(fmt::format("{}: the job that holds this folder is silent, and loses it after {} s",
                       path.parent_path().string(), std::max(timeout, time_to_release).count()));
    }
    if (waiting.elapsed() > timeout && unlink(path.c_str()) != 0) fail_with_errno("lock");
  }
}

void fence_off_others(const fs::path& own) {
  for (const fs::directory_entry& entry : fs::directory_iterator(own.parent_path())) {
    const fs::path name = entry.path().filename();
    if (name == own.filename() || !name.string().starts_with(staging_prefix)) continue;
    // It is moved away first, or its owner might publish a state that is half removed.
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
      staging_(folder / fmt::format("{}-{:08x}", staging_prefix, std::random_device()())),
      heartbeat_([this](const std::stop_token& stop) { beat_until(stop, lock_); }) {
  std::error_code problem;
  fs::create_directory(staging_, problem);
  if (problem) fail("cannot write: {}", problem.message());
  fence_off_others(staging_);
}

FolderLock::~FolderLock() {
  std::error_code ignored;  // The next job removes it.
  fs::remove_all(staging_, ignored);
}

bool FolderLock::is_lost() const {
  std::error_code ignored;
  return !fs::exists(staging_, ignored) && fs::exists(staging_.parent_path() / "lock", ignored);
}

}  // namespace lockstep::detail
