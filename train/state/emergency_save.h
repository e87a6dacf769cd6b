// Saving the last whole step after a peer has failed, with no collective.
//
// A thread waits for the watchdog's verdict or the launcher's request, since the program's own
// thread may be deep in a long pass, or stuck in MPI. Of the survivors on one machine, the first
// to get a lock writes, and the others wait for it.
#pragma once

#include <atomic>
#include <condition_variable>
#include <filesystem>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>

#include <lockstep/comm/control/job_folder.h>
#include <lockstep/comm/watchdog/verdict.h>
#include <lockstep/train/state/recovery_folder.h>

namespace lockstep::detail {

class EmergencySave {
 public:
  /// `staging` is rank 0's in the job's folder of states, which this machine may not see. A job
  /// that takes the folder over removes it, and so fences this one off. `first_step` needs no save.
  EmergencySave(const std::filesystem::path& folder, std::filesystem::path staging,
                std::int64_t first_step, const Group&);
  EmergencySave(const EmergencySave&) = delete;
  EmergencySave& operator=(const EmergencySave&) = delete;
  /// Finishes a save that is due. During unwinding one is due if the job will restart.
  ~EmergencySave();

  /// Does not return once the launcher has asked for the save.
  void set_mark(StepMark);
  /// Null before the first mark.
  std::shared_ptr<const StepMark> mark() const;
  /// Whether the ranks' digests of a mark were equal. Ranks that have once differed are held to
  /// differ.
  void note_comparison(bool were_equal);
  bool ranks_are_alike() const { return ranks_ == Ranks::alike; }
  /// Whether the state after that step is more than the job could get by starting again.
  bool would_save(std::int64_t step) const { return step > first_step_; }
  /// The state is not worth keeping.
  void cancel() { is_cancelled_ = true; }

 private:
  enum class Ranks : std::uint8_t { unknown, alike, different };

  bool is_due() const;
  void watch();
  void save_once() noexcept;
  void save();
  /// Returns false if the mark's arrays have changed meanwhile.
  bool write(const StepMark&);
  bool belongs_in_folder_of_states() const;

  std::optional<control::JobFolder> job_;
  std::optional<RecoveryFolder> recovery_;
  std::filesystem::path staging_;
  std::int64_t first_step_;
  bool speaks_;  ///< Ranks 0 and 1 give the warnings, since one of them should survive.
  bool will_restart_;
  bool spans_machines_;
  int exceptions_before_ = std::uncaught_exceptions();
  Descriptor holding_;

  mutable std::mutex mutex_;  ///< Guards the next two.
  std::shared_ptr<const StepMark> mark_;
  bool is_closed_ = false;
  std::condition_variable changed_;
  std::atomic<Ranks> ranks_ = Ranks::unknown;
  std::atomic<bool> is_cancelled_ = false;
  std::atomic<bool> has_become_due_ = false;  ///< As the watching thread last saw it.
  std::once_flag saved_;
  watchdog::FinalAction before_exit_{[this] { save_once(); }};
  std::thread thread_;
};

}  // namespace lockstep::detail
