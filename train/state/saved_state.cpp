// Training checkpoints, which are called saved states here, since checkpoint() is recomputation.
//
// A save hashes each rank's arrays, and gathers on rank 0 those that differ from its own. Rank 0
// copies a small state to host memory, and a thread writes that Snapshot while training goes on. A
// large one is written at once, by all ranks, and the thread only completes it. To resume, rank 0
// verifies a state. Then each rank reads what it needs, or else rank 0 hands the arrays out.
#include <fmt/format.h>

#include <array>
#include <atomic>
#include <chrono>
#include <csignal>
#include <functional>
#include <future>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include <lockstep/array/backend/backend.h>
#include <lockstep/array/core/residency.h>
#include <lockstep/array/memory.h>
#include <lockstep/base/environment.h>
#include <lockstep/base/fail.h>
#include <lockstep/base/fork.h>
#include <lockstep/comm/core/segments.h>
#include <lockstep/comm/section.h>
#include <lockstep/nn/optimizer.h>
#include <lockstep/reducer/ddp/synchronizer.h>
#include <lockstep/reducer/fully_sharded.h>
#include <lockstep/reducer/sharded/sliced_state_view.h>
#include <lockstep/train/core/collectives.h>
#include <lockstep/train/state/access.h>
#include <lockstep/train/state/emergency_save.h>
#include <lockstep/train/state/folder.h>
#include <lockstep/train/state/frozen.h>
#include <lockstep/train/state/parallel_write.h>
#include <lockstep/train/state/parts.h>
#include <lockstep/train/state/saved_state.h>

namespace lockstep::detail {
namespace {

std::atomic<bool> stop_was_requested = false;
static_assert(decltype(stop_was_requested)::is_always_lock_free, "A signal handler sets it.");

/// While it lives, SIGUSR1 and SIGTERM call request_stop(). A signal that the program already
/// handles or ignores is left as it is.
class StopSignals {
 public:
  StopSignals() {
    for (const int number : {SIGUSR1, SIGTERM}) {
      struct sigaction action{};
      sigaction(number, nullptr, &action);
      if (action.sa_handler != SIG_DFL) continue;
      action.sa_handler = [](int /*number*/) { train::request_stop(); };
      action.sa_flags = SA_RESTART;
      sigaction(number, &action, nullptr);
      caught_.push_back(number);
    }
  }

  StopSignals(const StopSignals&) = delete;
  ~StopSignals() {
    for (const int number : caught_) std::signal(number, SIG_DFL);
  }

 private:
  std::vector<int> caught_;
};

}  // namespace
}  // namespace lockstep::detail

namespace lockstep::train {
namespace {

using detail::broadcast_number;
using detail::fail;

/// When the number of ranks has changed, every rank gets rank 0's saved generator. This offsets its
/// seed and stream by as much as this rank's fresh generator differs from rank 0's. So a generator
/// that the ranks shared stays shared, and one that differed between them still differs.
StateDict spread_over_ranks(const Group& group, const Generator& generator, StateDict saved) {
  const StateDict fresh = generator.state_dict();
  for (const char* name : {"seed", "stream"}) {
    if (!saved.contains(name)) continue;  // load_state_dict() will report it.
    const auto own = fresh.at(name).item<std::int64_t>();
    const std::uint64_t offset = static_cast<std::uint64_t>(own) - broadcast_number(group, own);
    const std::uint64_t moved = saved[name].item<std::int64_t>() + offset;
    saved[name] = Array::from_vector<std::int64_t>({static_cast<std::int64_t>(moved)}, {});
  }
  return saved;
}

/// The copy bypasses the cache, so its memory goes back to the system after the save.
Array copy_on_host(const Array& array) {
  Array copy = detail::empty_once(array.shape(), array.dtype(), Device());
  copy.copy_(array);
  return copy;
}

/// A collective: whether the state is too large for a save to copy it.
bool is_too_large_to_copy(const Group& group, const StateDict& arrays) {
  const double limit =
      detail::environment_number("LOCKSTEP_SAVE_BUFFER_MIB").value_or(64) * (1 << 20);
  std::size_t bytes = 0;
  for (const auto& [name, array] : arrays) bytes += array.nbytes();
  return detail::on_any_rank(group, {static_cast<double>(bytes) > limit})[0];
}

/// Gathers the sharded arrays, but for those that the ranks of the group can write in slices.
void gather_sharded(StateDict& arrays, const Group& group, bool writes_slices) {
  for (auto& [name, array] : arrays) {
    if (!detail::has_sharded_storage(array)) continue;
    const detail::Shard* shard = detail::shard_of(array);
    const bool spans_group =
        shard != nullptr && shard->ranks().count_with_replicas() == group.size();
    if (!writes_slices || !spans_group) array = copy_on_host(array);
  }
}

}  // namespace

void request_stop() noexcept { detail::stop_was_requested = true; }

struct SavedState::Impl {
  Impl(std::filesystem::path where, Group ranks)
      : path(std::move(where)), group(std::move(ranks)), marker(group) {}

  void find_state();
  std::int64_t restore_saved();
  std::int64_t restore_rescued();
  StateDict own_arrays_of(detail::StateFolder::Found&) const;
  detail::FinishWriting start_writing(std::int64_t step) const;

  bool is_active() const { return !path.empty(); }

  detail::StateParts& parts_to_change() {
    if (has_resumed) fail("SavedState: add everything before resume() and the first step");
    return parts;
  }

  std::filesystem::path path;
  std::filesystem::path absolute_path;  ///< The program may change its working directory.
  Group group;
  detail::StateParts parts;
  detail::ParameterNames names;
  detail::StepMarker marker;
  std::optional<detail::StopSignals> signals;
  bool had_state = false;
  bool has_resumed = false;
  bool ranks_changed = false;
  std::int64_t latest_step = 0;
  std::optional<std::int64_t> step_in_writing;
  detail::OwningProcess owner;

  // Only on rank 0. The writing thread owns `folder` until `writing` is ready.
  std::optional<detail::StateFolder> folder;
  std::future<void> writing;

  bool recovers = detail::environment_number("LOCKSTEP_RECOVERY") != 0;
  std::filesystem::path staging;  ///< Rank 0's, by its path there.
  bool all_see_folder = false;
  std::optional<detail::RecoveryFolder> recovery;
  std::optional<detail::RescuedState> rescued;     ///< Set if that is the state to resume from.
  std::optional<detail::EmergencySave> emergency;  ///< It ends before rank 0 gives up the folder.
};

void SavedState::Impl::find_state() {
  // The marks of ranks that disagreed on this would hang.
  group.all_reduce(Array::wrap(&recovers, {}, Dtype::boolean), ReduceOp::min);
  staging = detail::all_gather_text(group, folder ? folder->staging().string() : "")[0];
  absolute_path = std::filesystem::absolute(path);
  // The staging folder has a random name, so no other folder passes for rank 0's.
  std::error_code ignored;
  const bool sees_folder = std::filesystem::exists(absolute_path / staging.filename(), ignored);
  all_see_folder = !detail::on_any_rank(group, {!sees_folder})[0];
  const std::int64_t saved_step =
      broadcast_number(group, folder ? detail::newest_step_in(path) : -1);
  recovery = detail::RecoveryFolder::of(path);
  if (recovery) rescued = detail::RescuedState::find(*recovery, group, saved_step);
  if (saved_step < 0) detail::refuse_lost_states(path, rescued ? rescued->rescued.step : -1, group);
  had_state = saved_step >= 0 || rescued;
}

std::int64_t SavedState::Impl::restore_saved() {
  detail::StateFolder::Found found;
  detail::on_rank_zero(group, [&] {
    found = folder->read_newest();
    detail::naming_file(found.path, [&] { parts.require_fit(found.snapshot); });
  });
  detail::Snapshot& saved = found.snapshot;
  const std::int64_t step = broadcast_number(group, saved.step);
  if (group.local_rank() == 0) detail::record_saved_step(path, step);
  ranks_changed = broadcast_number(group, saved.ranks) != group.size();
  parts.restore(own_arrays_of(found), fmt::format("{}, step {}", path.string(), step));
  return step;
}

/// A collective. Only rank 0 has found the state.
StateDict SavedState::Impl::own_arrays_of(detail::StateFolder::Found& found) const {
  const StateDict present = names.arrays_of_sources();
  const bool is_sharded = detail::on_any_rank(group, {detail::has_sharded_arrays(present)})[0];
  // Were each rank of many machines to read a replicated state, the file server would be swamped.
  const bool each_reads = all_see_folder && (is_sharded || group.local_size() == group.size());
  detail::Snapshot& saved = found.snapshot;
  if (each_reads) {
    const std::string name = detail::all_gather_text(group, found.path.filename())[0];
    if (group.rank() != 0) saved = detail::open_state(absolute_path / name);
  }
  if (ranks_changed) saved.differences.clear();
  if (each_reads) return detail::arrays_of_rank(saved, group.rank());
  return is_sharded ? detail::hand_out_on_demand(group, saved, present)
                    : detail::hand_out(group, saved.arrays, saved.differences);
}

/// A collective. The result is for rank 0.
detail::FinishWriting SavedState::Impl::start_writing(std::int64_t step) const {
  const detail::SlicedStateView without_gathering;
  detail::Snapshot snapshot = parts.describe();
  snapshot.step = step;
  snapshot.ranks = group.size();
  const bool is_large = is_too_large_to_copy(group, snapshot.arrays);
  gather_sharded(snapshot.arrays, group, is_large);
  snapshot.differences = detail::gather_differences(group, snapshot.arrays);
  const std::filesystem::path scratch =
      folder ? folder->begin_state()
             : detail::StateFolder::scratch_in(absolute_path / staging.filename());
  if (is_large) return detail::write_in_parallel(group, snapshot, scratch, all_see_folder);
  if (!folder) return {};
  for (auto& [name, array] : snapshot.arrays) array = copy_on_host(array);
  return [scratch, copy = std::move(snapshot)] { detail::write_state(scratch, copy); };
}

std::int64_t SavedState::Impl::restore_rescued() {
  const std::int64_t step = rescued->rescued.step;
  ranks_changed = rescued->rescued.ranks != group.size();
  parts.restore(rescued->read(*recovery, group, parts),
                fmt::format("the emergency save of step {}", step));
  return step;
}

SavedState::SavedState(const std::filesystem::path& folder, SavedStateOptions options, Group group)
    : impl_(std::make_unique<Impl>(folder, std::move(group))) {
  if (options.keep < 1) fail("SavedState: keep must be at least 1, not {}", options.keep);
  add("default_generator", default_generator());
  if (folder.empty()) return;
  impl_->signals.emplace();
  detail::on_rank_zero(impl_->group, [&] { impl_->folder.emplace(folder, options.keep); });
  impl_->find_state();
}

SavedState::~SavedState() {
  // A forked child lacks the threads that write and hold the lock, and the folder is its parent's.
  if (!impl_->owner.is_this_one()) {
    std::ignore = impl_.release();
    return;
  }
  impl_->emergency.reset();
  // A run that has ended by itself must not come back after a later failure of the program.
  const bool has_ended_well =
      std::uncaught_exceptions() == 0 && detail::watchdog::standing_verdict() == nullptr;
  if (impl_->recovery && has_ended_well && impl_->has_resumed)
    impl_->recovery->remove_all_but(detail::control::world_number());
  try {
    if (impl_->writing.valid()) impl_->writing.get();
  } catch (const std::exception& error) {
    detail::warn(error.what());
  }
}

void SavedState::add_part(const std::string& name, std::function<StateDict()> get,
                          std::function<void(const StateDict&)> set) {
  impl_->parts_to_change().add_part(name, {{std::move(get), std::move(set)}});
}

void SavedState::add_optimizer(const std::string& name, const optim::Optimizer& optimizer,
                               const std::function<StateDict()>& get,
                               const std::function<void(const StateDict&)>& set) {
  detail::ParameterNames& names = impl_->names;
  add_part(
      name, [&names, &optimizer, get] { return names.with_names(get(), optimizer.parameters()); },
      [&names, &optimizer, set](const StateDict& saved) {
        set(names.in_order_of(optimizer.parameters(), saved));
      });
  impl_->marker.add_optimizer(name, optimizer);
}

void SavedState::take_names_from(const std::string& name, const nn::Module& module) {
  impl_->names.add_source(name, [&module] { return module.state_dict(); });
}

void SavedState::add_value(const std::string& name, std::function<Array()> get,
                           std::function<void(const Array&)> set) {
  impl_->parts_to_change().add_value(name, {std::move(get), std::move(set)});
}

void SavedState::add_without_frozen(const std::string& name, nn::Module& module) {
  const auto part = std::make_shared<detail::StateWithoutFrozen>(module);
  add_part(
      name, [part] { return part->state_dict(); },
      [part](const StateDict& arrays) { part->load_state_dict(arrays); });
  take_names_from(name, module);
}

void SavedState::add(const std::string& name, DistributedDataParallel& wrapper) {
  detail::StateParts::Part part{
      {[&wrapper] { return wrapper.state_dict(); },
       [&wrapper](const StateDict& arrays) { wrapper.load_state_dict(arrays); }}};
  part.loads_last = true;
  impl_->parts_to_change().add_part(name, std::move(part));
  impl_->marker.add_wrapper(name, detail::Synchronizer::of(wrapper));
}

void SavedState::add(const std::string& name, FullyShardedDataParallel& wrapper) {
  add(name, static_cast<DistributedDataParallel&>(wrapper));
}

void SavedState::add(const std::string& name, Generator generator) {
  const auto get = [generator] { return generator.state_dict(); };
  add_part(name, get, [this, kept = std::move(generator)](const StateDict& saved) {
    kept.load_state_dict(impl_->ranks_changed ? spread_over_ranks(impl_->group, kept, saved)
                                              : saved);
  });
  impl_->marker.add_generator(name);
}

void SavedState::add(const std::string& name, const Tensor& tensor) {
  if (!tensor.defined()) fail("SavedState: '{}' is undefined", name);
  const auto set = [tensor](const Array& saved) {
    if (saved.shape() != tensor.shape() || saved.dtype() != tensor.dtype()) {
      fail("it was {} {} and is now {} {}", saved.dtype(), saved.shape(), tensor.dtype(),
           tensor.shape());
    }
    Array(tensor.detach()).copy_(saved);
  };
  add_value(name, [tensor] { return Array(tensor.detach()); }, set);
  impl_->names.add_source(name, [tensor] { return StateDict{{"", tensor}}; });
}

void SavedState::add(const std::string& name, std::string& text) {
  add_value(
      name, [&text] { return Array::wrap(text.data(), {std::ssize(text)}, Dtype::uint8); },
      [&text](const Array& saved) {
        const auto bytes = saved.to_vector<std::uint8_t>();
        text.assign(bytes.begin(), bytes.end());
      });
}

void SavedState::require_same(const std::string& setting, const std::string& value) {
  impl_->parts_to_change().add_setting(setting, value);
}

bool SavedState::has_state() const { return impl_->had_state; }

std::optional<std::int64_t> SavedState::resume() {
  if (std::exchange(impl_->has_resumed, true)) fail("SavedState: resume() was called twice");
  if (!impl_->had_state) return std::nullopt;
  const Section section("resuming");
  impl_->latest_step = impl_->rescued ? impl_->restore_rescued() : impl_->restore_saved();
  empty_cache();  // The arrays that were read have sizes that training may never ask for.
  if (impl_->recovery && impl_->group.local_rank() == 0)
    impl_->recovery->remove_all_but(impl_->rescued ? impl_->rescued->rescued.world : -1);
  // The launcher's folder ends with the job, so the state also goes where it will last.
  if (impl_->rescued) save(impl_->latest_step);
  return impl_->latest_step;
}

void SavedState::mark(std::int64_t step) {
  if (!impl_->has_resumed) fail("SavedState: call resume() before the first mark");
  if (!detail::SavedStateAccess::takes_marks(*this)) return;
  if (!impl_->emergency)
    impl_->emergency.emplace(impl_->path, impl_->staging, impl_->latest_step, impl_->group);
  impl_->emergency->set_mark(impl_->marker.mark(
      step, impl_->parts, impl_->emergency->ranks_are_alike(), impl_->emergency->would_save(step)));
}

void SavedState::save(std::int64_t step) {
  if (!impl_->has_resumed) fail("SavedState: call resume() before the first save");
  if (step < impl_->latest_step) {
    fail("SavedState: step {} cannot be saved after step {}", step, impl_->latest_step);
  }
  impl_->latest_step = step;
  if (!impl_->is_active()) return;
  const Section section("saving");
  wait();

  detail::FinishWriting finish = impl_->start_writing(step);
  impl_->step_in_writing = step;
  if (!impl_->folder) return;
  // The future would hold on to its argument, so the thread takes the memory away and frees it.
  const auto write = [&folder = *impl_->folder, &path = impl_->path,
                      step](detail::FinishWriting&& given) {
    folder.add(step, std::exchange(given, nullptr));
    detail::record_saved_step(path, step);
  };
  impl_->writing = std::async(std::launch::async, write, std::move(finish));
}

void SavedState::wait() {
  if (!impl_->is_active()) return;
  const std::optional<std::int64_t> step = std::exchange(impl_->step_in_writing, std::nullopt);
  detail::on_rank_zero(impl_->group, [&] {
    if (impl_->writing.valid()) std::exchange(impl_->writing, {}).get();
  });
  // After a restart, this group's rank 0 may be on one of the other machines.
  if (step && impl_->group.rank() != 0 && impl_->group.local_rank() == 0) {
    detail::record_saved_step(impl_->path, *step);
  }
}

bool SavedState::should_stop() {
  if (!impl_->is_active()) return false;
  const bool save_has_ended =
      impl_->writing.valid() &&
      impl_->writing.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  const auto mark = impl_->emergency ? impl_->emergency->mark() : nullptr;
  const std::int64_t digest = mark ? mark->own_digest : 0;
  std::array<std::int64_t, 4> numbers{detail::stop_was_requested.exchange(false) ? 1 : 0,
                                      save_has_ended ? 1 : 0, digest, -digest};
  impl_->group.all_reduce(Array::wrap(numbers.data(), {4}, Dtype::int64), ReduceOp::max);
  const auto [stop, has_outcome, highest, minus_lowest] = numbers;
  if (mark) impl_->emergency->note_comparison(highest == -minus_lowest);
  if (has_outcome != 0) wait();
  return stop != 0;
}

}  // namespace lockstep::train

namespace lockstep::detail {

void SavedStateAccess::add_replicated_value(train::SavedState& saved, const std::string& name,
                                            std::function<Array()> get,
                                            std::function<void(const Array&)> set) {
  saved.add_value(name, std::move(get), std::move(set));
  saved.impl_->marker.add_replicated_value(name);
}

bool SavedStateAccess::takes_marks(const train::SavedState& saved) {
  return saved.impl_->is_active() && saved.impl_->recovers && saved.impl_->group.size() > 1;
}

void SavedStateAccess::cancel_emergency_save(train::SavedState& saved) {
  if (saved.impl_->emergency) saved.impl_->emergency->cancel();
}

}  // namespace lockstep::detail
