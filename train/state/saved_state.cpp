// Training checkpoints, which are called saved states here, since checkpoint() is recomputation.
//
// A save hashes each rank's arrays, gathers on rank 0 those that differ from its own, and copies
// the whole to host memory. A thread then writes that Snapshot while training goes on. A resume
// does the reverse: rank 0 reads, broadcasts its arrays, and scatters the differences.
#include <fmt/format.h>

#include <array>
#include <atomic>
#include <chrono>
#include <csignal>
#include <functional>
#include <future>
#include <map>
#include <set>
#include <string>
#include <tuple>
#include <unordered_map>
#include <utility>
#include <vector>

#include <lockstep/array/core/saved_names.h>
#include <lockstep/base/environment.h>
#include <lockstep/base/fail.h>
#include <lockstep/base/fork.h>
#include <lockstep/comm/core/segments.h>
#include <lockstep/comm/section.h>
#include <lockstep/nn/core/optimizer_state.h>
#include <lockstep/nn/optimizer.h>
#include <lockstep/reducer/ddp.h>
#include <lockstep/train/core/collectives.h>
#include <lockstep/train/state/folder.h>
#include <lockstep/train/state/frozen.h>
#include <lockstep/train/state/saved_state.h>
#include <lockstep/train/state/snapshot.h>

namespace lockstep::detail {
namespace {

constexpr const char* values_part = "values";

template <class Map>
std::set<std::string> names_in(const Map& map) {
  std::set<std::string> names;
  for (const auto& entry : map) names.insert(entry.first);
  return names;
}

void compare_names(const std::set<std::string>& saved, const std::set<std::string>& own,
                   std::vector<std::string>& differences) {
  for (const std::string& name : saved) {
    if (!own.contains(name)) differences.push_back(fmt::format("only the state has '{}'", name));
  }
  for (const std::string& name : own) {
    if (!saved.contains(name)) differences.push_back(fmt::format("only this run has '{}'", name));
  }
}

/// What a program has added to its saved state: how to read each piece, and how to restore it.
class StateParts {
 public:
  template <class Contents>
  struct Access {
    std::function<Contents()> get;
    std::function<void(const Contents&)> set;
  };
  struct Part : Access<NamedArrays> {
    /// For a DistributedDataParallel, whose history refers to the model as it is once loaded.
    bool loads_last = false;
  };

  void add_part(const std::string& name, Part part) {
    require_new(name);
    parts_.emplace(name, std::move(part));
  }

  /// Values are single arrays, which share the part "values".
  void add_value(const std::string& name, Access<Array> access) {
    require_new(name);
    values_.emplace(name, std::move(access));
  }

  void add_setting(const std::string& name, const std::string& value) {
    if (!settings_.emplace(name, value).second) fail("SavedState: '{}' is given twice", name);
  }

  /// What this rank holds now. The arrays may share the parts' memory.
  Snapshot describe() const {
    Snapshot snapshot{.settings = settings_, .parts = part_names()};
    for (const auto& [name, part] : parts_) put_under(name, part.get(), snapshot.arrays);
    for (const auto& [name, value] : values_) {
      put_under(values_part, {{name, value.get()}}, snapshot.arrays);
    }
    for (const auto& [name, array] : snapshot.arrays) {
      if (!array.defined()) fail("SavedState: '{}' is undefined", name);
    }
    return snapshot;
  }

  /// Refuses other settings, parts or values than this program's, and lists every difference.
  void require_fit(const Snapshot& saved) const {
    std::vector<std::string> differences;
    for (const auto& [name, value] : saved.settings) {
      if (const auto own = settings_.find(name); own != settings_.end() && own->second != value) {
        differences.push_back(fmt::format("{} was {} and is now {}", name, value, own->second));
      }
    }
    compare_names(names_in(saved.settings), names_in(settings_), differences);
    compare_names(saved.parts, part_names(), differences);
    compare_names(names_in(arrays_under(values_part, saved.arrays)), names_in(values_),
                  differences);
    if (differences.empty()) return;
    throw Error(fmt::format("it does not fit this run: {}", fmt::join(differences, "; ")));
  }

  /// Loads all the parts. An error's message starts with `source`.
  void restore(const NamedArrays& arrays, const std::string& source) const {
    const NamedArrays values = arrays_under(values_part, arrays);
    for (const auto& [name, value] : values_) restore_one(source, name, value, values.at(name));
    for (const bool last : {false, true}) {
      for (const auto& [name, part] : parts_) {
        if (part.loads_last == last) restore_one(source, name, part, arrays_under(name, arrays));
      }
    }
  }

 private:
  void require_new(const std::string& name) const {
    if (!is_part_name(name)) {
      fail("SavedState: the name '{}' is not 1 to 100 letters, digits, - and _", name);
    }
    if (name == values_part || parts_.contains(name) || values_.contains(name)) {
      fail("SavedState: the name '{}' is taken", name);
    }
  }

  std::set<std::string> part_names() const {
    std::set<std::string> names = names_in(parts_);
    if (!values_.empty()) names.insert(values_part);
    return names;
  }

  template <class Contents>
  static void restore_one(const std::string& source, const std::string& name,
                          const Access<Contents>& access, const Contents& contents) {
    try {
      access.set(contents);
    } catch (const GroupError&) {
      throw;
    } catch (const Error& error) {
      fail("{}: '{}' does not fit this run: {}", source, name, error.what());
    }
  }

  std::map<std::string, Part> parts_;
  std::map<std::string, Access<Array>> values_;
  std::map<std::string, std::string> settings_;
};

/// An optimizer knows its parameters only by position. This finds their names among the modules and
/// tensors of a saved state, and matches the optimizer's state by them.
class ParameterNames {
 public:
  /// `arrays` share the memory of the part's tensors. A lone tensor has an empty name.
  void add_source(const std::string& part, std::function<NamedArrays()> arrays) {
    sources_.emplace(part, std::move(arrays));
  }

  /// The state of an optimizer of `parameters`, with their names added.
  NamedArrays with_names(NamedArrays state, const Tensors& parameters) const {
    state[saved_names_key] = pack_names(names_of(parameters));
    return state;
  }

  /// The reverse, for an optimizer that may list them in another order. It refuses a state of other
  /// parameters. One that was saved without names stays in its order.
  NamedArrays in_order_of(const Tensors& parameters, NamedArrays state) const {
    const auto packed = state.extract(saved_names_key);
    if (packed.empty()) return state;
    const std::vector<std::string> saved = unpack_names(packed.mapped());
    const std::vector<std::string> own = names_of(parameters);
    // Another number of parameters is for the optimizer to refuse.
    if (saved == own || saved.size() != own.size()) return state;

    const std::vector<std::size_t> positions = saved_positions(saved, own);
    for (std::size_t index = 0; index < own.size(); ++index) {
      if (const std::string& theirs = saved[positions[index]]; theirs != own[index]) {
        fail("the state is of {}, but the optimizer has {} instead", parameter_called(theirs),
             parameter_called(own[index]));
      }
    }
    return reorder_optimizer_state(state, positions);
  }

 private:
  static std::string parameter_called(const std::string& name) {
    return name.empty() ? "a parameter that is not saved" : fmt::format("'{}'", name);
  }

  /// As "PART/NAME", or empty for a tensor that no source holds.
  std::vector<std::string> names_of(const Tensors& parameters) const {
    // A tied tensor gets the first of its names in the alphabet, which no order of layers changes.
    std::unordered_map<const void*, std::string> by_address;
    for (const auto& [part, arrays] : sources_) {
      for (const auto& [name, array] : arrays()) {
        if (array.numel() == 0) continue;
        by_address.emplace(array.data(), name.empty() ? part : fmt::format("{}/{}", part, name));
      }
    }
    std::vector<std::string> names;
    for (const Array parameter : parameters) {
      names.push_back(parameter.numel() > 0 ? by_address[parameter.data()] : "");
    }
    return names;
  }

  std::map<std::string, std::function<NamedArrays()>> sources_;
};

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

Array copy_on_host(const Array& array) {
  Array copy = Array::empty(array.shape(), array.dtype());
  copy.copy_(array);
  return copy;
}

}  // namespace

void request_stop() noexcept { detail::stop_was_requested = true; }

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

  // Only on rank 0. The writing thread owns `folder` until `writing` is ready.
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
  impl_->had_state = broadcast_number(impl_->group, impl_->had_state ? 1 : 0) != 0;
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
  impl_->latest_step = broadcast_number(group, saved.step);
  if (group.local_rank() == 0) detail::record_saved_step(impl_->path, impl_->latest_step);
  impl_->ranks_changed = broadcast_number(group, saved.ranks) != group.size();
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
  std::array<bool, 2> flags{detail::stop_was_requested.exchange(false), save_has_ended};
  impl_->group.all_reduce(Array::wrap(flags.data(), {2}, Dtype::boolean));
  const auto [stop, has_outcome] = flags;
  if (has_outcome) wait();
  return stop;
}

}  // namespace lockstep::train
