#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include <lockstep/array/random.h>
#include <lockstep/autograd/tensor.h>
#include <lockstep/comm/group.h>
#include <lockstep/train/state/stop.h>

namespace lockstep {
class DistributedDataParallel;
class FullyShardedDataParallel;
namespace detail {
struct SavedStateAccess;
}  // namespace detail
namespace nn {
class Module;
}  // namespace nn
namespace optim {
class Optimizer;
}  // namespace optim
}  // namespace lockstep

namespace lockstep::train {

using StateDict = std::map<std::string, Array>;

/// A module, an optimizer, or a class of your own.
template <class Part>
concept Stateful = requires(Part& part) { part.load_state_dict(StateDict(part.state_dict())); };

struct SavedStateOptions {
  int keep = 3;  ///< How many whole states stay in the folder.
};

/// Saves what a run needs to go on, and brings it back. Every rank makes the same calls, and only
/// rank 0 need see the folder. With an empty path it does nothing. See docs/resuming.md.
///
///   SavedState saved(folder);
///   saved.add("model", model);
///   for (auto step = saved.resume().value_or(0); step < steps;) {
///     saved.mark(step);
///     ...
///     if (++step % 100 == 0) saved.save(step);
///   }
///   saved.wait();
class SavedState {
 public:
  /// Makes the folder if need be, and refuses one that another job is using, or that is itself a
  /// state.
  explicit SavedState(const std::filesystem::path& folder, SavedStateOptions = {},
                      Group = Group::world());
  SavedState(const SavedState&) = delete;
  /// Lets a save finish. It can only warn of a failure, so call wait() first.
  ~SavedState();

  // What is saved, all of it added before resume(). Names are made of letters, digits, - and _.
  // The default generator is always there. What is added must outlive the calls that use it.

  /// An optimizer's state is matched by the names that its parameters have in the modules and
  /// tensors that are added, before it or after.
  template <Stateful Part>
  void add(const std::string& name, Part& part) {
    const auto get = [&part] { return part.state_dict(); };
    const auto set = [&part](const StateDict& arrays) { part.load_state_dict(arrays); };
    if constexpr (std::is_convertible_v<Part*, const optim::Optimizer*>) {
      add_optimizer(name, part, get, set);
    } else {
      add_part(name, get, set);
    }
    if constexpr (std::is_convertible_v<Part*, const nn::Module*>) take_names_from(name, part);
  }
  /// As add(), but it saves only a checksum of each parameter that is frozen now and stays
  /// unchanged, as those under a LoRA adapter do. The program loads them itself, before this call.
  void add_without_frozen(const std::string& name, nn::Module&);
  void add(const std::string& name, DistributedDataParallel&);
  void add(const std::string& name, FullyShardedDataParallel&);
  void add(const std::string& name, Generator);
  void add(const std::string& name, const Tensor&);  ///< Restored in place.
  void add(const std::string& name, std::string&);
  template <class Number>
    requires std::is_arithmetic_v<Number>
  void add(const std::string& name, Number& number) {
    add_value(
        name,
        [&number] { return Array::from_vector<Stored<Number>>({Stored<Number>(number)}, {}); },
        [&number](const Array& array) { number = Number(array.item<Stored<Number>>()); });
  }
  template <class Number>
    requires std::is_arithmetic_v<Number>
  void add(const std::string& name, std::vector<Number>& numbers) {
    add_value(
        name, [&numbers] { return Array::from_vector(numbers, {std::ssize(numbers)}); },
        [&numbers](const Array& array) { numbers = array.to_vector<Number>(); });
  }
  /// Makes resume() refuse a state that was saved with another value for this setting.
  void require_same(const std::string& setting, const std::string& value);

  /// Whether there was a state to resume from when the folder was opened.
  bool has_state() const;
  /// Loads the newest whole state and gives its step, or nothing for a new folder. A state that
  /// does not fit is an error. Call it once, before the first save.
  std::optional<std::int64_t> resume();
  /// Between steps, and before any collective that follows the optimizer's step: notes that `step`
  /// steps have ended. If a rank then dies or freezes, the others save the state as it is now.
  void mark(std::int64_t step);
  /// Between steps: takes the state, and brings it to the disk while training goes on. It first
  /// does wait().
  void save(std::int64_t step);
  /// Returns when the last save is on the disk. If that failed, every rank throws.
  void wait();
  /// Whether any rank has been asked to stop, at the price of one tiny all-reduce. All ranks get
  /// the same answer. It also throws as soon as a save is known to have failed.
  bool should_stop();

 private:
  friend struct detail::SavedStateAccess;

  template <class Number>
  using Stored = std::conditional_t<std::is_integral_v<Number>, std::int64_t, double>;

  void add_part(const std::string& name, std::function<StateDict()> get,
                std::function<void(const StateDict&)> set);
  void add_optimizer(const std::string& name, const optim::Optimizer&,
                     const std::function<StateDict()>& get,
                     const std::function<void(const StateDict&)>& set);
  void take_names_from(const std::string& name, const nn::Module&);
  void add_value(const std::string& name, std::function<Array()> get,
                 std::function<void(const Array&)> set);

  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace lockstep::train
