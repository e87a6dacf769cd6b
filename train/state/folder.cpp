#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <condition_variable>
#include <filesystem>
#include <fstream>
#include <functional>
#include <mutex>
#include <optional>
#include <random>
#include <string>
#include <thread>
#include <utility>

#include <lockstep/base/environment.h>
#include <lockstep/base/file.h>
#include <lockstep/base/polling.h>
#include <lockstep/comm/control/job_folder.h>
#include <lockstep/train/state/folder.h>

namespace lockstep::detail {

// ---- the lock -----------------------------------------------------------------------------------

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

/// The system releases the lock when the process ends, however it does.
bool try_to_lock(const Descriptor& lock, const fs::path& path) {
  if (flock(lock.number(), LOCK_EX | LOCK_NB) == 0) return true;
  if (errno == EWOULDBLOCK) return false;
  if (errno != ENOLCK && errno != ENOSYS && errno != EOPNOTSUPP) fail_with_errno("lock");
  warn(fmt::format("{}: this file system has no locks, so make sure that no other job uses it",
                   path.parent_path().string()));
  return true;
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
    const std::string beat = fmt::format("{:020}\n", count);
    if (pwrite(lock.number(), beat.data(), beat.size(), 0) > 0) {
      // Sends the beat to a file server, without waiting for a disk.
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
    // The ranks of the last world may have been cut off, and take as long to notice as the rest
    // did.
    if (control::world_number() > 0 && waiting.elapsed() < timeout) continue;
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

/// A job's exclusive hold on a folder of states: a lock with a lease, and fencing.
///
/// flock() alone would stay with a job that is paused or cut off. So the holder also writes a
/// heartbeat into the lock file, and a new job takes over once that stops. The old holder may yet
/// wake up, and must be fenced off. So a holder changes the folder only by renames to and from a
/// staging folder of its own, and a new holder removes the staging folders of all others. From then
/// on their renames fail, however late they come.
class FolderLock {
 public:
  explicit FolderLock(const fs::path& folder)
      : lock_(take_lock(folder / "lock")),
        staging_(folder / fmt::format("{}-{:08x}", staging_prefix, std::random_device()())),
        heartbeat_([this](const std::stop_token& stop) { beat_until(stop, lock_); }) {
    std::error_code problem;
    fs::create_directory(staging_, problem);
    if (problem) fail("cannot write: {}", problem.message());
    fence_off_others(staging_);
  }

  FolderLock(const FolderLock&) = delete;
  ~FolderLock() {
    std::error_code ignored;  // The next job removes it.
    fs::remove_all(staging_, ignored);
  }

  const std::filesystem::path& staging() const { return staging_; }
  bool is_lost() const {
    std::error_code ignored;
    return !fs::exists(staging_, ignored) && fs::exists(staging_.parent_path() / "lock", ignored);
  }

 private:
  Descriptor lock_;
  std::filesystem::path staging_;
  std::jthread heartbeat_;
};

// ---- the states ---------------------------------------------------------------------------------

namespace {

/// A state's step, and how many of that step were already there when it was saved.
using StateOrder = std::pair<std::int64_t, int>;

std::string name_of_state(StateOrder order) {
  const std::string name = fmt::format("step-{:09}", order.first);
  return order.second == 0 ? name : fmt::format("{}.{}", name, order.second);
}

/// Nothing for a name that name_of_state() would not give, such as that of a user's copy.
std::optional<StateOrder> order_of_state(const std::string& name) {
  constexpr std::string_view prefix = "step-";
  if (!name.starts_with(prefix)) return std::nullopt;
  StateOrder order;
  const char* const end = name.data() + name.size();
  const char* const dot = std::from_chars(name.data() + prefix.size(), end, order.first).ptr;
  if (dot != end) std::from_chars(dot + 1, end, order.second);
  return name_of_state(order) == name ? std::optional(order) : std::nullopt;
}

std::vector<fs::path> states_among(const fs::directory_iterator& entries) {
  std::vector<fs::path> states;
  for (const fs::directory_entry& entry : entries) {
    if (order_of_state(entry.path().filename())) states.push_back(entry.path());
  }
  return states;
}

void make_durable_folder(const fs::path& path) {
  std::error_code problem;
  if (fs::is_directory(path, problem)) return;
  make_durable_folder(path.parent_path());
  fs::create_directory(path, problem);
  if (problem) fail("cannot make the folder: {}", problem.message());
  flush_folder(path.parent_path());
}

/// Tries what a save ends with. A mounted bucket may allow all else.
void require_renames(const fs::path& scratch) {
  const fs::path trial = scratch.parent_path() / "trial";
  std::error_code problem;
  fs::create_directory(trial, problem);
  if (problem) fail("cannot write: {}", problem.message());
  std::ofstream(trial / "file").flush();
  fs::rename(trial, scratch, problem);
  if (problem) {
    fail(
        "this file system cannot rename a folder ({}), which an atomic save needs. If it is a "
        "mounted bucket, save to a disk and copy the states from there",
        problem.message());
  }
  fs::remove_all(scratch, problem);
}

/// A job that was given one state in place of its folder of states would start from nothing.
void refuse_single_state(const fs::path& path) {
  if (!states_in(path).empty()) return;
  std::error_code ignored;
  fs::path resolved = fs::weakly_canonical(path, ignored);
  if (!resolved.has_filename()) resolved = resolved.parent_path();
  const fs::path parent = resolved.parent_path();
  // It may have been removed since, as older states are.
  const bool is_named_as_one = order_of_state(resolved.filename()) && !states_in(parent).empty();
  if (!is_state_folder(resolved) && !is_named_as_one) return;
  fail(
      "this names one state, not the folder that holds a job's states. To resume from the newest, "
      "give {}. To resume from this one, copy it into a new folder as step-NNNNNNNNN, and give "
      "that",
      parent.string());
}

}  // namespace

std::vector<fs::path> states_in(const fs::path& folder) {
  std::error_code ignored;
  return states_among(fs::directory_iterator(folder, ignored));
}

std::int64_t newest_step_in(const fs::path& folder) {
  std::int64_t newest = -1;
  for (const fs::path& state : states_in(folder))
    newest = std::max(newest, order_of_state(state.filename()).value_or(StateOrder()).first);
  return newest;
}

std::string name_of_step(std::int64_t step) { return name_of_state({step, 0}); }

StateFolder::StateFolder(fs::path path, int keep) : path_(std::move(path)), keep_(keep) {
  naming_file(path_, [&] {
    path_ = fs::absolute(path_);  // The program may change its working directory.
    refuse_single_state(path_);
    make_durable_folder(path_);
    lock_ = std::make_unique<FolderLock>(path_);
    scratch_ = scratch_in(lock_->staging());
    require_renames(scratch_);
  });
}

StateFolder::~StateFolder() = default;

const fs::path& StateFolder::staging() const { return lock_->staging(); }

StateFolder::Found StateFolder::read_newest() {
  for (const fs::path& state : newest_first()) {
    try {
      Found found{state, read_state(state)};
      wholeness_[state] = true;
      return found;
    } catch (const NewerStateFormat&) {
      throw;
    } catch (const Error& error) {
      warn(fmt::format("skipping a damaged state, which stays where it is: {}", error.what()));
      wholeness_[state] = false;
    }
  }
  fail("{}: no state in it is whole. To start again, move them away or use another folder",
       path_.string());
}

const fs::path& StateFolder::begin_state() const {
  remove_scratch();
  std::error_code ignored;
  fs::create_directory(scratch_, ignored);
  return scratch_;
}

void StateFolder::add(std::int64_t step, const std::function<void()>& write) {
  try {
    const fs::path state = free_name(step);
    write();
    fs::rename(scratch_, state);
    flush_folder(path_);
    wholeness_[state] = true;
  } catch (const std::exception& error) {
    remove_scratch();
    fail("{}: step {} was not saved, and earlier states are as they were: {}", path_.string(), step,
         lock_->is_lost() ? "another job has taken this folder over" : error.what());
  }
  try {
    remove_old_states();
  } catch (const std::exception& error) {
    warn(fmt::format("{}: an old state was not removed: {}", path_.string(), error.what()));
  }
}

std::vector<fs::path> StateFolder::newest_first() const {
  std::vector<fs::path> states = states_among(fs::directory_iterator(path_));
  std::ranges::sort(states, std::greater(),
                    [](const fs::path& state) { return order_of_state(state.filename()); });
  return states;
}

fs::path StateFolder::free_name(std::int64_t step) const {
  int copy = 0;
  for (const fs::path& state : newest_first()) {
    const StateOrder order = order_of_state(state.filename()).value_or(StateOrder());
    if (order.first == step) copy = std::max(copy, order.second + 1);
  }
  return path_ / name_of_state({step, copy});
}

bool StateFolder::is_whole(const fs::path& state) {
  if (const auto known = wholeness_.find(state); known != wholeness_.end()) return known->second;
  try {
    verify_state(state);
    return wholeness_[state] = true;
  } catch (const Error&) {
    return wholeness_[state] = false;
  }
}

void StateFolder::remove_old_states() {
  int whole = 0;
  for (const fs::path& state : newest_first()) {
    // A damaged state does not count as one that is kept, and it is the user's to remove.
    if (!is_whole(state) || ++whole <= keep_) continue;
    fs::rename(state, scratch_);
    wholeness_.erase(state);
    fs::remove_all(scratch_);
  }
}

void StateFolder::remove_scratch() const {
  std::error_code ignored;  // The next save tries again.
  fs::remove_all(scratch_, ignored);
}

// ---- the record across restarts -----------------------------------------------------------------

namespace {

constexpr std::int64_t no_saved_step = -1;

/// The record is keyed by the path as the program gave it, since each machine has its own working
/// directory.
std::optional<fs::path> record_file_for(const fs::path& folder) {
  const auto job = control::JobFolder::from_environment();
  if (!job) return std::nullopt;
  return job->path / fmt::format("saved-{:x}", hash_value(folder));
}

std::int64_t step_saved_before_restart(const fs::path& folder) {
  const auto file = record_file_for(folder);
  std::int64_t restarts = 0;
  std::int64_t step = 0;
  if (!file || !(std::ifstream(*file) >> restarts >> step)) return no_saved_step;
  // Between two restarts a program may empty a folder and use it again.
  return restarts < control::world_number() ? step : no_saved_step;
}

}  // namespace

void record_saved_step(const fs::path& folder, std::int64_t step) {
  const auto file = record_file_for(folder);
  try {
    if (file) save_text(*file, fmt::format("{} {}\n", control::world_number(), step));
  } catch (const Error& error) {
    warn(fmt::format("a restart will not notice if the saved states are lost: {}", error.what()));
  }
}

void refuse_lost_states(const fs::path& folder, std::int64_t rescued_step, const Group& group) {
  std::int64_t step = step_saved_before_restart(folder);
  group.all_reduce(Array::wrap(&step, {}, Dtype::int64), ReduceOp::max);
  if (step <= rescued_step) return;
  fail(
      "{}: this job had saved step {} there before it restarted, but rank 0 now finds no state. "
      "The folder was removed, or is on another machine's disk; bring it back and start the job "
      "again",
      folder.string(), step);
}

}  // namespace lockstep::detail
