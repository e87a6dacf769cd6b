#pragma once

#include <filesystem>
#include <thread>

#include <lockstep/base/file.h>

namespace lockstep::detail {

/// A job's exclusive hold on a folder of states: a lock with a lease, and fencing.
///
/// A lock alone would stay with a job that is paused or cut off, and on some file systems would
/// hold on one machine only. So the holder also writes a heartbeat into the lock file, and a new
/// job takes over once that stops. The old holder may yet wake up, and must be fenced off. So a
/// holder changes the folder only by renames to and from a staging folder of its own, and a new
/// holder removes the staging folders of all others. From then on their renames fail, however late
/// they come.
class FolderLock {
 public:
  explicit FolderLock(const std::filesystem::path& folder);
  FolderLock(const FolderLock&) = delete;
  ~FolderLock();

  const std::filesystem::path& staging() const { return staging_; }
  bool is_lost() const;

 private:
  Descriptor lock_;
  std::filesystem::path staging_;
  std::jthread heartbeat_;
};

}  // namespace lockstep::detail
