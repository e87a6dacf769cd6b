#include <array>
#include <chrono>
#include <future>
#include <tuple>
#include <utility>

#include <lockstep/base/environment.h>
#include <lockstep/base/fork.h>
#include <lockstep/comm/core/segments.h>
#include <lockstep/comm/section.h>
#include <lockstep/nn/optimizer.h>
#include <lockstep/reducer/ddp.h>
#include <lockstep/train/state/exchange.h>
#include <lockstep/train/state/folder.h>
#include <lockstep/train/state/parameter_names.h>
#include <lockstep/train/state/parts.h>
#include <lockstep/train/state/restart_record.h>
#include <lockstep/train/state/saved_state.h>
#include <lockstep/train/state/stop_signals.h>

namespace lockstep::train {
namespace {

using detail::fail;

std::int64_t number_of_rank_zero(const Group& group, std::int64_t number) {
  group.broadcast(Array::wrap(&number, {}, Dtype::int64), 0);
  return number;
}

/// On another number of ranks all are given rank 0's generator. This moves its seed and stream by
/// as much as this run's generator differs from rank 0's, so that what ranks share stays shared,
/// and what they draw apart stays apart.
StateDict spread_over_ranks(const Group& group, const Generator& generator, StateDict saved) {
  const StateDict fresh = generator.state_dict();
  for (const char* name : {"seed", "stream"}) {
    if (!saved.contains(name)) continue;  // The generator will say so.
    const auto own = fresh.at(name).item<std::int64_t>();
    const std::uint64_t offset = static_cast<std::uint64_t>(own) - number_of_rank_zero(group, own);
    const std::uint64_t moved = saved[name].item<std::int64_t>() + offset;
    saved[name] = Array::from_vector<std::int64_t>({static_cast<std::int64_t>(moved)}, {});
  }
  return saved;
}

Array copy_on_host(const Array& array) {
  Array copy = Array::empty(array.shape(), array.dtype());
  copy.copy_(array);
  return copy;
}

}  // namespace

struct SavedState::Impl {
  Impl(std::filesystem::path where, Group ranks)
      : path(std::move(where)), group(std::move(ranks)) {}

  bool is_active() const { return !path.empty(); }

  detail::StateParts& parts_to_change() {
    if (has_resumed) fail("SavedState: add everything before resume() and the first step");
    return parts;
  }

  std::filesystem::path path;
  Group group;
  detail::StateParts parts;
  detail::ParameterNames names;
  std::optional<detail::StopSignals> signals;
  bool had_state = false;
  bool has_resumed = false;
  bool ranks_changed = false;
  std::int64_t latest_step = 0;
  std::optional<std::int64_t> step_in_writing;
  detail::OwningProcess owner;

  // On rank 0. The folder is the writing thread's until its future is ready.
  std::optional<detail::StateFolder> folder;
  std::future<void> writing;
};

SavedState::SavedState(const std::filesystem::path& folder, SavedStateOptions options, Group group)
    : impl_(std::make_unique<Impl>(folder, std::move(group))) {
  if (options.keep < 1) fail("SavedState: keep must be at least 1, not {}", options.keep);
  add("default_generator", default_generator());
  if (folder.empty()) return;
  impl_->signals.emplace();
  detail::on_rank_zero(impl_->group, [&] {
    impl_->had_state = impl_->folder.emplace(folder, options.keep).has_state();
  });
  impl_->had_state = number_of_rank_zero(impl_->group, impl_->had_state ? 1 : 0) != 0;
  if (!impl_->had_state) detail::refuse_lost_states(folder, impl_->group);
}

SavedState::~SavedState() {
  // A forked child lacks the threads that write and hold the lock, and the folder is its parent's.
  if (!impl_->owner.is_this_one()) {
    std::ignore = impl_.release();
    return;
  }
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
  const detail::ParameterNames& names = impl_->names;
  add_part(
      name, [&names, &optimizer, get] { return names.with_names(get(), optimizer.parameters()); },
      [&names, &optimizer, set](const StateDict& saved) {
        set(names.in_order_of(optimizer.parameters(), saved));
      });
}

void SavedState::take_names_from(const std::string& name, const nn::Module& module) {
  impl_->names.add_source(name, [&module] { return module.state_dict(); });
}

void SavedState::add_value(const std::string& name, std::function<Array()> get,
                           std::function<void(const Array&)> set) {
  impl_->parts_to_change().add_value(name, {std::move(get), std::move(set)});
}

void SavedState::add(const std::string& name, DistributedDataParallel& wrapper) {
  detail::StateParts::Part part{
      {[&wrapper] { return wrapper.state_dict(); },
       [&wrapper](const StateDict& arrays) { wrapper.load_state_dict(arrays); }}};
  part.loads_last = true;
  impl_->parts_to_change().add_part(name, std::move(part));
}

void SavedState::add(const std::string& name, Generator generator) {
  const auto get = [generator] { return generator.state_dict(); };
  add_part(name, get, [this, kept = std::move(generator)](const StateDict& saved) {
    kept.load_state_dict(impl_->ranks_changed ? spread_over_ranks(impl_->group, kept, saved)
                                              : saved);
  });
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
  const Group& group = impl_->group;

  detail::StateFolder::Found found;
  detail::on_rank_zero(group, [&] {
    found = impl_->folder->read_newest();
    detail::naming_file(found.path, [&] { impl_->parts.require_fit(found.snapshot); });
  });
  detail::Snapshot& saved = found.snapshot;
  impl_->latest_step = number_of_rank_zero(group, saved.step);
  if (group.local_rank() == 0) detail::record_saved_step(impl_->path, impl_->latest_step);
  impl_->ranks_changed = number_of_rank_zero(group, saved.ranks) != group.size();
  if (impl_->ranks_changed) saved.differences.clear();
  impl_->parts.restore(detail::hand_out(group, saved.arrays, saved.differences),
                       fmt::format("{}, step {}", impl_->path.string(), impl_->latest_step));
  return impl_->latest_step;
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

  detail::Snapshot snapshot = impl_->parts.describe();
  snapshot.step = step;
  snapshot.ranks = impl_->group.size();
  snapshot.differences = detail::gather_differences(impl_->group, snapshot.arrays);
  impl_->step_in_writing = step;
  if (!impl_->folder) return;
  for (auto& [name, array] : snapshot.arrays) array = copy_on_host(array);
  // The future would hold on to its argument, so the thread takes the memory away and frees it.
  const auto write = [&folder = *impl_->folder, &path = impl_->path,
                      step](detail::Snapshot&& given) {
    folder.add(detail::Snapshot(std::move(given)));
    detail::record_saved_step(path, step);
  };
  impl_->writing = std::async(std::launch::async, write, std::move(snapshot));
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
  std::array<bool, 2> flags{detail::take_stop_request(), save_has_ended};
  impl_->group.all_reduce(Array::wrap(flags.data(), {2}, Dtype::boolean));
  const auto [stop, has_outcome] = flags;
  if (has_outcome) wait();
  return stop;
}

}  // namespace lockstep::train
