#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <vector>

#include <lockstep/train/state/folder_lock.h>
#include <lockstep/train/state/snapshot.h>

namespace lockstep::detail {

/// The states in a job's folder, or none if it cannot be listed.
std::vector<std::filesystem::path> states_in(const std::filesystem::path& folder);

/// The folder that holds a job's states, each in a folder of its own. A state comes and goes by a
/// rename, so whatever has a state's name was written whole. It is locked while this object lives.
class StateFolder {
 public:
  StateFolder(std::filesystem::path, int keep);

  struct Found {
    std::filesystem::path path;
    Snapshot snapshot;
  };

  bool has_state() const { return !newest_first().empty(); }
  /// Warns of each damaged state that it passes over. It is an error if none is whole.
  Found read_newest();
  /// Adds a state, and only then removes those that are too old.
  void add(const Snapshot&);

 private:
  std::vector<std::filesystem::path> newest_first() const;
  std::filesystem::path free_name(std::int64_t step) const;
  bool is_whole(const std::filesystem::path& state);
  void remove_old_states();
  void remove_scratch() const;

  std::filesystem::path path_;
  int keep_;
  std::optional<FolderLock> lock_;
  std::filesystem::path scratch_;  ///< Where a state is while it is being written or removed.
  std::map<std::filesystem::path, bool> wholeness_;  ///< Of the states written or verified so far.
};

}  // namespace lockstep::detail
