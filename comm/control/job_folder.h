// The files through which `lockstep run` and the ranks on its machine arrange a recovery. They lie
// in LOCKSTEP_JOB_FOLDER, and are removed when a world ends.
#pragma once

#include <filesystem>
#include <optional>

#include <lockstep/base/file.h>

namespace lockstep::detail::control {

struct JobFolder {
  /// Nothing under another launcher.
  static std::optional<JobFolder> from_environment();

  std::filesystem::path world() const { return path / "world"; }
  /// The launcher makes it before it kills the ranks, to ask them for an emergency save.
  std::filesystem::path closing() const { return world() / "closing"; }
  /// Locked, shared, by each rank that may yet make an emergency save.
  std::filesystem::path holding() const { return world() / "holding"; }
  /// Locked by the rank that is making one.
  std::filesystem::path saving() const { return world() / "saving"; }
  std::filesystem::path saved() const { return world() / "saved"; }
  /// It exists once the world has finished a step.
  std::filesystem::path trained() const { return world() / "trained"; }

  std::filesystem::path path;
};

/// LOCKSTEP_RESTART_COUNT, which numbers the worlds of a job from 0.
int world_number();

/// Opens a file for writing, and makes it if need be. The result is closed if that fails.
Descriptor touch(const std::filesystem::path&);
/// Whether any process holds a flock() on the file.
bool is_locked(const std::filesystem::path&);

}  // namespace lockstep::detail::control
