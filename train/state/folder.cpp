#include <algorithm>
#include <charconv>
#include <filesystem>
#include <fstream>
#include <functional>
#include <optional>
#include <string>
#include <utility>

#include <lockstep/base/environment.h>
#include <lockstep/base/file.h>
#include <lockstep/comm/control/job_folder.h>
#include <lockstep/train/state/folder.h>
#include <lockstep/train/state/folder_lock.h>

namespace lockstep::detail {

// ---- the states ---------------------------------------------------------------------------------

namespace {

namespace fs = std::filesystem;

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
