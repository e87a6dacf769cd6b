#include <sys/file.h>

#include <cerrno>
#include <cstdio>
#include <random>

#include <lockstep/base/environment.h>
#include <lockstep/base/polling.h>
#include <lockstep/base/scoped.h>
#include <lockstep/comm/control/event_loop.h>
#include <lockstep/reducer/core/agreement.h>
#include <lockstep/train/state/emergency_save.h>
#include <lockstep/train/state/folder.h>

namespace lockstep::detail {
namespace {

constexpr Seconds between_looks{0.05};
/// How long an optimizer step that is under way may take to end in the next mark.
constexpr Seconds time_for_next_mark{4};
constexpr Seconds time_for_another_writer{300};
constexpr Seconds time_to_be_killed{600};

bool path_exists(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::exists(path, ignored);
}

/// Writes beside `scratch`, and gives the state its name only if the mark is still intact then.
bool write_if_intact(const StepMark& mark, const std::filesystem::path& scratch,
                     const std::filesystem::path& state) {
  const std::filesystem::path unfinished =
      scratch / fmt::format("unfinished-{:08x}", std::random_device()());
  const OnExit clean_up([&] {
    std::error_code ignored;
    std::filesystem::remove_all(unfinished, ignored);
  });
  std::filesystem::create_directory(unfinished);
  write_state(unfinished, mark.to_snapshot());
  if (!mark.is_intact()) return false;
  std::error_code problem;
  std::filesystem::rename(unfinished, state, problem);
  if (problem && !path_exists(state)) fail("{}: {}", state.string(), problem.message());
  flush_folder(state.parent_path());
  return true;
}

}  // namespace

EmergencySave::EmergencySave(const std::filesystem::path& folder, std::filesystem::path staging,
                             std::int64_t first_step, const Group& group)
    : job_(control::JobFolder::from_environment()),
      recovery_(RecoveryFolder::of(folder)),
      staging_(std::move(staging)),
      first_step_(first_step),
      speaks_(group.rank() < 2),
      will_restart_(job_ && environment_number("LOCKSTEP_RESTARTS_LEFT") > 0),
      spans_machines_(job_ && environment_number("GROUP_WORLD_SIZE") > 1) {
  if (job_) {
    holding_ = control::touch(job_->holding());
    flock(holding_.number(), LOCK_SH);
  }
  thread_ = control::start_quiet_thread([this] { watch(); });
}

EmergencySave::~EmergencySave() {
  {
    const std::scoped_lock lock(mutex_);
    is_closed_ = true;
  }
  changed_.notify_all();
  thread_.join();
  if (is_due() || (will_restart_ && std::uncaught_exceptions() > exceptions_before_)) save_once();
}

void EmergencySave::set_mark(StepMark mark) {
  if (recovery_) recovery_->write_record(mark);
  auto next = std::make_shared<const StepMark>(std::move(mark));
  {
    const std::scoped_lock lock(mutex_);
    mark_.swap(next);
  }
  // Ranks that can still reach each other would otherwise train on past their emergency save.
  // This one waits to be killed, since an error of its own would be taken for the first cause.
  if (watchdog::standing_verdict() == nullptr && has_become_due_) {
    std::this_thread::sleep_for(time_to_be_killed);
    fail("the launcher asked for an emergency save, but has not ended this rank since");
  }
}

std::shared_ptr<const StepMark> EmergencySave::mark() const {
  const std::scoped_lock lock(mutex_);
  return mark_;
}

void EmergencySave::note_comparison(bool were_equal) {
  if (ranks_ != Ranks::different) ranks_ = were_equal ? Ranks::alike : Ranks::different;
}

bool EmergencySave::is_due() const {
  return watchdog::standing_verdict() != nullptr || (job_ && path_exists(job_->closing()));
}

void EmergencySave::watch() {
  std::unique_lock lock(mutex_);
  while (!changed_.wait_for(lock, between_looks, [this] { return is_closed_; })) {
    lock.unlock();
    has_become_due_ = is_due();
    if (has_become_due_) return save_once();
    lock.lock();
  }
}

void EmergencySave::save_once() noexcept {
  std::call_once(saved_, [this] {
    try {
      save();
    } catch (const std::exception& error) {
      warn(fmt::format("the emergency save has failed, so the job goes back to its last save: {}",
                       error.what()));
    }
    holding_ = Descriptor();
  });
}

void EmergencySave::save() {
  std::shared_ptr<const StepMark> tried = mark();
  if (!tried) return;
  while (true) {
    if (is_cancelled_ || !would_save(tried->replicated.step) ||
        tried->divergences != divergences_found())
      return;
    if (tried->is_intact() && write(*tried)) return;
    poll_for(tried->is_whole ? time_for_next_mark : Seconds(0), [&] {
      const std::scoped_lock lock(mutex_);
      return mark_ != tried || is_closed_;
    });
    if (mark() == tried) break;
    tried = mark();
  }
  if (!speaks_) return;
  if (tried->is_fully_sharded) {
    return warn(fmt::format(
        "the job goes back to its last save, since the model is fully sharded and no survivor "
        "holds all of the state after step {}",
        tried->replicated.step));
  }
  warn(fmt::format(
      "rank {} cannot save the state after step {}, since {}. Unless another rank can, the job "
      "goes back to its last save",
      tried->rank, tried->replicated.step,
      tried->is_whole ? "the next step has changed the weights already"
                      : "the slices of the sharded optimizer are not in shared memory"));
}

/// A job that restarts finds its state on the machines. Otherwise only the folder outlasts it. The
/// side of a partition that is cut off hears the same verdict as the other, so neither may save.
bool EmergencySave::belongs_in_folder_of_states() const {
  const control::Failure* verdict = watchdog::standing_verdict();
  const bool may_be_cut_off =
      spans_machines_ && (verdict == nullptr || verdict->kind == control::Failure::Kind::frozen);
  return !will_restart_ && !may_be_cut_off && path_exists(staging_);
}

bool EmergencySave::write(const StepMark& mark) {
  const std::int64_t step = mark.replicated.step;
  const Descriptor turn = control::touch(job_ ? job_->saving() : staging_ / "saving");
  const auto has_turn = [&] {
    return flock(turn.number(), LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK;
  };
  if (!poll_for(time_for_another_writer, has_turn)) return true;

  const std::filesystem::path folder = staging_.parent_path();
  const bool is_for_machine = (will_restart_ || spans_machines_) && !recovery_->has_saved(step);
  const bool is_for_folder = belongs_in_folder_of_states() && newest_step_in(folder) < step;
  if ((!is_for_machine && !is_for_folder) || mark.has_nan_weights()) return true;
  if (is_for_machine) {
    const std::filesystem::path state = recovery_->path_of(
        {step, control::world_number(), mark.replicated.ranks, ranks_ != Ranks::alike ? 1 : 0});
    if (!write_if_intact(mark, state.parent_path(), state)) return false;
  }
  if (is_for_folder && ranks_ != Ranks::alike) {
    warn(
        fmt::format("{}: step {} is not saved there, since each rank may have had state of its own",
                    folder.string(), step));
  } else if (is_for_folder) {
    if (!write_if_intact(mark, staging_, folder / name_of_step(step))) return false;
    std::fputs(fmt::format("lockstep: rank {} has saved the state after step {} in {}\n", mark.rank,
                           step, folder.string())
                   .c_str(),
               stderr);
  }
  if (job_) control::touch(job_->saved());
  return true;
}

}  // namespace lockstep::detail
