// Optimizer state sharding, which is also known as ZeRO-1. Each rank updates one slice of each
// parameter, and an all-gather then gives every rank the new weights.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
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

/// This rank's slice of each parameter that is worth dividing.
class OptimizerSlices {
 public:
  using Arrays = std::map<std::string, Array>;

  OptimizerSlices(const DistributedDataParallel&, optim::ShardOver);

  /// What to update here of a parameter and its gradient. The others get it from share().
  std::pair<Tensor, Tensor> take(const Tensor& parameter, const Tensor& grad, double lr,
                                 std::int64_t step);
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

  Group group_;
  std::weak_ptr<const Synchronizer> wrapper_;
  Tensors replicated_;
  std::unordered_map<const void*, std::size_t> numbers_;
  DividedArrays updated_;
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
    const auto [parameter, grad] = slices_.take(whole.parameter, whole.grad, whole.lr, whole.step);
    Base::update_through_master({parameter, grad, whole.group, whole.lr, whole.step, whole.state});
  }
  void finish_step() override {
    slices_.share();
    Base::finish_step();
  }

  detail::OptimizerSlices slices_;
};

}  // namespace optim
}  // namespace lockstep
