// What outlasts a restart in the launcher's folder on one machine: the states that survivors have
// saved there, and each rank's record of the arrays that are its own.
#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string_view>

#include <lockstep/base/file.h>
#include <lockstep/train/state/step_mark.h>

namespace lockstep::detail {

/// An emergency save. The fields are all of one type, so that ranks can exchange them as an array.
struct Rescued {
  auto operator<=>(const Rescued&) const = default;

  std::int64_t step = -1;
  std::int64_t world = 0;
  std::int64_t ranks = 0;
  std::int64_t needs_records =
      0;  ///< 1 if the ranks differed in more than their generators' streams.
};

/// A file that is overwritten at every step, through a mapping, which spares a system call.
class RecordFile {
 public:
  explicit RecordFile(Descriptor file) : file_(std::move(file)) {}

  /// Does nothing if there is no room.
  void overwrite(std::string_view bytes);

 private:
  Descriptor file_;
  std::shared_ptr<void> mapping_;
  std::size_t mapped_bytes_ = 0;
};

class RecoveryFolder {
 public:
  /// For the job's states in `folder`. Nothing under another launcher.
  static std::optional<RecoveryFolder> of(const std::filesystem::path& folder);

  /// The one of the highest step that an earlier world has left here, or one of step -1.
  Rescued newest() const;
  /// Whether this world has left one of at least that step.
  bool has_saved(std::int64_t step) const;
  std::filesystem::path path_of(const Rescued&) const;

  /// It keeps the two latest. A record that cannot be written is missed only after a failure.
  void write_record(const StepMark&);
  std::optional<NamedArrays> read_record(const Rescued&, int rank) const;

  /// Removes what earlier worlds have left, but for that world's.
  void remove_all_but(std::int64_t world) const;

 private:
  explicit RecoveryFolder(std::filesystem::path path) : path_(std::move(path)) {}

  std::filesystem::path world_folder(std::int64_t world) const {
    return path_ / std::to_string(world);
  }
  std::filesystem::path record_file(std::int64_t world, int rank, std::size_t slot) const;
  Rescued newest_of(std::int64_t world) const;

  std::filesystem::path path_;
  std::array<std::optional<RecordFile>, 2> records_;
  std::size_t records_written_ = 0;
};

/// The state that a restarted job should resume from, in place of the newest in its folder.
class RescuedState {
 public:
  /// A collective: the emergency save of the highest step on any machine, if that is above
  /// `saved_step` and nothing of it has been lost.
  static std::optional<RescuedState> find(const RecoveryFolder&, const Group&,
                                          std::int64_t saved_step);

  /// A collective: this rank's arrays.
  NamedArrays read(const RecoveryFolder&, const Group&, const StateParts&) const;

  Rescued rescued;
  int reader = 0;  ///< The lowest rank on whose machine it lies.
};

}  // namespace lockstep::detail
