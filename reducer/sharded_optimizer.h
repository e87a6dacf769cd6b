// Optimizer state sharding, which is also known as ZeRO-1. Each rank updates one slice of each
// parameter, and an all-gather then gives every rank the new weights.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <unordered_map>
#include <utility>
#include <vector>

#include <lockstep/nn/optimizer.h>
#include <lockstep/reducer/ddp.h>

namespace lockstep {

namespace optim {
/// Which ranks divide the work. Those of a machine add no traffic to the network.
enum class ShardOver { machine, all_ranks };
}  // namespace optim

namespace detail {

class AtomicStep;
class Gatherer;

/// How to update a parameter, or any slice of it.
struct SliceUpdate {
  using State = std::map<std::string, Tensor>;

  std::function<void(const Tensor& parameter, const Tensor& grad, State&)> apply;
  State& state;
  double lr;
  std::int64_t step;
  bool allows_chunks;  ///< Whether `apply` may be called for each of several parts of a slice.
  bool is_one_kernel;  ///< Whether the optimizer's own update is a single fused kernel.
};

/// This rank's slice of each parameter that is worth dividing.
class OptimizerSlices {
 public:
  using Arrays = std::map<std::string, Array>;

  OptimizerSlices(const DistributedDataParallel&, optim::ShardOver);

  /// Updates this rank's part of a parameter. The others get it from share().
  void update(const Tensor& parameter, const Tensor& grad, const SliceUpdate&);
  void share();

  /// These convert between an optimizer's state for the slices and that for whole parameters.
  Arrays join(Arrays state, const Tensors& parameters) const;
  Arrays cut(Arrays state, const Tensors& parameters) const;

 private:
  /// An array of which each rank has a slice, and a digest of what it must be on all.
  struct Divided {
    Array flat;
    std::uint64_t contents;
  };
  /// By the parameter's number in the wrapper, which is the same on all ranks.
  using DividedArrays = std::multimap<std::size_t, Divided>;

  bool divides(const Tensor& parameter) const;
  Array own_slice(const Array&) const;
  void complete(const DividedArrays&, bool is_state) const;
  static std::uint64_t digest_of(const DividedArrays&);
  bool show_shared(Arrays& state, const Tensors& parameters) const;

  Group group_;
  std::shared_ptr<Gatherer> gatherer_;  ///< For the state that a SlicedStateView shows.
  std::weak_ptr<const Synchronizer> wrapper_;
  Tensors replicated_;
  std::unordered_map<const void*, std::size_t> numbers_;
  DividedArrays updated_;
  std::map<std::size_t, std::size_t> state_sizes_;  ///< As AtomicStep::StateSizes.
  /// Set by the first state_dict() for a recovery. It holds null if steps cannot be atomic.
  mutable std::optional<std::shared_ptr<AtomicStep>> atomic_;
};

}  // namespace detail

namespace optim {

/// `Base`, with the same results and the same state_dict(), but each rank updates only its slice of
/// a parameter and remembers only that slice's state. What `wrapper` does not keep the same on all
/// ranks is left whole. Construction, step() and state_dict() are collectives.
template <class Base>
  requires(Base::is_element_wise)
class Sharded final : public Base {
 public:
  Sharded(const DistributedDataParallel& wrapper, Tensors parameters,
          typename Base::Options options = {}, ShardOver ranks = ShardOver::machine)
      : Base(std::move(parameters), options), slices_(wrapper, ranks) {}

  std::map<std::string, Array> state_dict() const override {
    return slices_.join(Base::state_dict(), this->parameters());
  }
  void load_state_dict(const std::map<std::string, Array>& state) override {
    Base::load_state_dict(slices_.cut(state, this->parameters()));
  }

 private:
  // Slicing comes first, so that master weights are divided like the rest of the state.
  void update_through_master(const typename Base::Update& whole) override {
    const auto apply = [this, group = whole.group, lr = whole.lr, step = whole.step](
                           const Tensor& parameter, const Tensor& grad,
                           detail::SliceUpdate::State& state) {
      Base::update_through_master({parameter, grad, group, lr, step, state});
    };
    // A user's own optimizer may count its calls.
    constexpr bool is_fused =
        std::is_same_v<Base, Sgd> || std::is_same_v<Base, Adam> || std::is_same_v<Base, AdamW>;
    constexpr bool is_built_in = is_fused || std::is_same_v<Base, RMSprop>;
    slices_.update(whole.parameter, whole.grad,
                   {apply, whole.state, whole.lr, whole.step, is_built_in, is_fused});
  }
  bool takes_parameter_slices() const override { return true; }
  void finish_step() override {
    slices_.share();
    Base::finish_step();
  }

  detail::OptimizerSlices slices_;
};

}  // namespace optim
}  // namespace lockstep
