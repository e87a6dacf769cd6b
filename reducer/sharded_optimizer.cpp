#include <bit>
#include <functional>

#include <lockstep/array/core/format.h>
#include <lockstep/autograd/engine/tensor_impl.h>
#include <lockstep/base/hash.h>
#include <lockstep/comm/core/segments.h>
#include <lockstep/nn/core/optimizer_state.h>
#include <lockstep/reducer/ddp/synchronizer.h>
#include <lockstep/reducer/fully_sharded/gatherer.h>
#include <lockstep/reducer/sharded/atomic_step.h>
#include <lockstep/reducer/sharded/sliced_state_view.h>
#include <lockstep/reducer/sharded_optimizer.h>

namespace lockstep::detail {
namespace {

/// Below this, updating a slice twice costs less than passing it on.
constexpr std::int64_t shortest_slice = 1024;

Group dividing_ranks(const Group& group, optim::ShardOver ranks) {
  return group.split(ranks == optim::ShardOver::machine ? first_rank_on_machine(group) : 0);
}

Array flattened(const Array& array) { return array.reshape({array.numel()}); }

}  // namespace

OptimizerSlices::OptimizerSlices(const DistributedDataParallel& wrapper, optim::ShardOver ranks)
    : group_(dividing_ranks(wrapper.synchronizer_->group(), ranks)),
      wrapper_(wrapper.synchronizer_) {
  const Group& all = wrapper.synchronizer_->group();
  const bool is_first_replica = group_.size() == all.size() || first_rank_on_machine(all) == 0;
  gatherer_ = std::make_shared<Gatherer>(group_, GathererOptions{all.size(), is_first_replica});
  for (const ParameterSink& sink : wrapper.synchronizer_->sinks()) {
    const Tensor& parameter = sink.parameter();
    const bool is_worth_it =
        group_.size() > 1 && parameter.numel() >= shortest_slice * group_.size();
    if (!is_worth_it || !array_of(parameter).is_contiguous()) continue;
    numbers_.emplace(&impl_of(parameter), replicated_.size());
    replicated_.push_back(parameter);
  }
}

bool OptimizerSlices::divides(const Tensor& parameter) const {
  return numbers_.contains(&impl_of(parameter));
}

Array OptimizerSlices::own_slice(const Array& array) const {
  return slice_of_rank(flattened(array), group_.size(), group_.rank());
}

void OptimizerSlices::update(const Tensor& parameter, const Tensor& grad, const SliceUpdate& how) {
  AtomicStep* const atomic = atomic_ ? atomic_->get() : nullptr;
  if (!divides(parameter)) {
    if (atomic == nullptr) return how.apply(parameter, grad, how.state);
    return atomic->defer([=] { how.apply(parameter, grad, how.state); });
  }
  if (wrapper_.expired()) {
    fail("Sharded: its DistributedDataParallel is gone, so the ranks' gradients may differ");
  }
  // Slices that took different steps would still make identical replicas, so no checksum would
  // tell.
  const std::uint64_t contents =
      digest_with(how.step, std::bit_cast<std::uint32_t>(static_cast<float>(how.lr)));
  const std::size_t number = numbers_.at(&impl_of(parameter));
  updated_.emplace(number, Divided{flattened(array_of(parameter)), contents});
  if (atomic != nullptr) return atomic->update(number, grad, how);
  how.apply(Tensor(own_slice(array_of(parameter))), Tensor(own_slice(array_of(grad))), how.state);
  state_sizes_[number] = how.state.size();
}

std::uint64_t OptimizerSlices::digest_of(const DividedArrays& arrays) {
  std::uint64_t digest = 0;
  for (const auto& [number, array] : arrays)
    digest = digest_with(digest_with(digest, number), array.contents);
  return digest;
}

void OptimizerSlices::complete(const DividedArrays& arrays, bool is_state) const {
  std::vector<Array> flats;
  for (const auto& [number, array] : arrays) flats.push_back(array.flat);
  gather_in_place(group_, flats, is_state ? Call::Kind::sharded_state : Call::Kind::sharded_step,
                  digest_of(arrays));
}

void OptimizerSlices::share() {
  const DividedArrays updated = std::exchange(updated_, {});
  if (atomic_ && *atomic_) return (*atomic_)->commit(digest_of(updated));
  complete(updated, /*is_state=*/false);
}

/// Returns whether the state is whole then.
bool OptimizerSlices::show_shared(Arrays& state, const Tensors& parameters) const {
  if (!atomic_) atomic_ = AtomicStep::make(group_, replicated_, state_sizes_);
  std::vector<AtomicStep::Slice> slices;
  bool divides_any = false;
  for (std::size_t index = 0; index < parameters.size(); ++index) {
    if (!divides(parameters[index])) continue;
    divides_any = true;
    const std::size_t prefix = state_prefix(index).size();
    const Shape slice_shape = own_slice(array_of(parameters[index])).shape();
    for (auto& [name, array] : state_of_parameter(state, index)) {
      if (array.shape() != slice_shape) continue;
      slices.push_back({numbers_.at(&impl_of(parameters[index])), name.substr(prefix), array});
    }
  }
  return *atomic_ ? (*atomic_)->show_wholes(slices) : !divides_any;
}

OptimizerSlices::Arrays OptimizerSlices::join(Arrays state, const Tensors& parameters) const {
  if (SharedStateView* view = SharedStateView::current()) {
    if (!view->is_needed || !show_shared(state, parameters)) view->is_whole = false;
    if (atomic_ && *atomic_) (*atomic_)->allow_rolling_forward(view->ranks_are_alike);
    return state;
  }
  DividedArrays wholes;
  for (std::size_t index = 0; index < parameters.size(); ++index) {
    if (!divides(parameters[index])) continue;
    const Shape slice_shape = own_slice(array_of(parameters[index])).shape();
    for (auto& [name, array] : state_of_parameter(state, index)) {
      if (array.shape() != slice_shape) continue;
      const std::size_t number = numbers_.at(&impl_of(parameters[index]));
      const std::uint64_t contents =
          std::hash<std::string>()(name.substr(state_prefix(index).size()));
      if (SlicedStateView::is_active()) {
        array =
            gatherer_->make_array(array, parameters[index].shape(), digest_with(contents, number));
        continue;
      }
      const Array whole = Array::empty(parameters[index].shape(), array.dtype(), array.device());
      own_slice(whole).copy_(std::exchange(array, whole));
      wholes.emplace(number, Divided{flattened(whole), contents});
    }
  }
  complete(wholes, /*is_state=*/true);
  return state;
}

OptimizerSlices::Arrays OptimizerSlices::cut(Arrays state, const Tensors& parameters) const {
  for (std::size_t index = 0; index < parameters.size(); ++index) {
    if (!divides(parameters[index])) continue;
    for (auto& [name, array] : state_of_parameter(state, index)) {
      if (!array.defined() || array.shape() != parameters[index].shape()) continue;
      const IndexRange own = range_of_rank(array.numel(), group_.size(), group_.rank());
      const auto read = [whole = array, own](ElementRun run) {
        return peek_elements(whole, {own.begin + run.first, run.count}).to(Device()).contiguous();
      };
      array = read_on_demand({own.length()}, array.dtype(), read);
    }
  }
  return state;
}

}  // namespace lockstep::detail
