#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#include <lockstep/train/state/snapshot.h>

namespace lockstep::detail {

class FolderLock;

/// The states in a job's folder, or none if it cannot be listed.
std::vector<std::filesystem::path> states_in(const std::filesystem::path& folder);

/// The step of the newest, whole or not, or -1.
std::int64_t newest_step_in(const std::filesystem::path& folder);
/// The name of the first state of that step.
std::string name_of_step(std::int64_t step);

/// The folder that holds a job's states, each in a folder of its own. A state comes and goes by a
/// rename, so whatever has a state's name was written whole. It is locked while this object lives.
class StateFolder {
 public:
  StateFolder(std::filesystem::path, int keep);
  StateFolder(const StateFolder&) = delete;
  ~StateFolder();

  struct Found {
    std::filesystem::path path;
    Snapshot snapshot;
  };

  bool has_state() const { return !newest_first().empty(); }
  /// This job's own folder within it, from which a state is renamed.
  const std::filesystem::path& staging() const;
  /// Where, in a staging folder, a state is while it is being written or removed.
  static std::filesystem::path scratch_in(const std::filesystem::path& staging) {
    return staging / "state";
  }
  /// Warns of each damaged state that it passes over. It is an error if none is whole.
  Found read_newest();
  /// Makes an empty folder for the files of the next state. A failure shows when they are written.
  const std::filesystem::path& begin_state() const;
  /// Calls `write` to complete those files, gives the state its name, and only then removes the
  /// states that are too old.
  void add(std::int64_t step, const std::function<void()>& write);

 private:
  std::vector<std::filesystem::path> newest_first() const;
  std::filesystem::path free_name(std::int64_t step) const;
  bool is_whole(const std::filesystem::path& state);
  void remove_old_states();
  void remove_scratch() const;

  std::filesystem::path path_;
  int keep_;
  std::unique_ptr<FolderLock> lock_;
  std::filesystem::path scratch_;
  std::map<std::filesystem::path, bool> wholeness_;  ///< For the states written or verified so far.
};

// A job under `lockstep run` remembers across restarts that it has saved a state. The record is in
// the launcher's folder on each machine, so it is still there when the states are not.

/// Notes that `folder` holds a state of `step`. It does nothing under another launcher.
void record_saved_step(const std::filesystem::path& folder, std::int64_t step);

/// A collective, for a folder with no state. Throws if any rank's machine noted one there before
/// the latest restart, of a later step than the job can resume from.
void refuse_lost_states(const std::filesystem::path& folder, std::int64_t rescued_step,
                        const Group&);

}  // namespace lockstep::detail
