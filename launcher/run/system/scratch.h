#pragma once

#include <filesystem>
#include <string>

#include <lockstep/comm/control/job_folder.h>

namespace lockstep::launcher {

/// All that a launcher, Open MPI and the ranks make on this machine for their own use. It is kept
/// under one name, so that it can be removed even if none of them had the chance.
class Scratch {
 public:
  /// Only picks the name.
  Scratch();

  void create() const;
  /// Removes what a world has left, and makes its folders afresh.
  void renew_world() const;
  void remove() const;

  const std::filesystem::path& folder() const { return folder_; }
  std::filesystem::path world_folder() const { return job_folder().world(); }
  detail::control::JobFolder job_folder() const { return {folder_}; }
  /// In /dev/shm, if that can be written.
  std::filesystem::path memory_folder() const;
  /// How the names of the ranks' shared-memory segments start.
  std::string segment_prefix() const { return name_ + "-segment"; }

 private:
  std::string name_;
  std::filesystem::path folder_;
};

}  // namespace lockstep::launcher
