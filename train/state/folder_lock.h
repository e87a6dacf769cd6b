#pragma once

#include <filesystem>
#include <thread>

#include <lockstep/base/file.h>

namespace lockstep::detail {

/// One job's hold on a folder of states.
///
/// The lock alone would stay with a job that is paused or cut off. So the holder also shows that it
/// is alive, and one that has stopped doing so is replaced. It may yet wake up. So each holder
/// changes the folder only by renames to and from a workshop of its own, and taking the folder
/// removes the workshops of all others: from then on their renames fail, however late they come.
class FolderLock {
 public:
  explicit FolderLock(const std::filesystem::path& folder);
  FolderLock(const FolderLock&) = delete;
  ~FolderLock();

  const std::filesystem::path& workshop() const { return workshop_; }
  bool is_lost() const;

 private:
  Descriptor lock_;
  std::filesystem::path workshop_;
  std::jthread pulse_;
};

}  // namespace lockstep::detail
