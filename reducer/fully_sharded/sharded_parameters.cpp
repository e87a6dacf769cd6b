#include <algorithm>
#include <map>
#include <utility>

#include <lockstep/array/backend/compute.h>
#include <lockstep/array/core/access.h>
#include <lockstep/array/core/format.h>
#include <lockstep/array/memory.h>
#include <lockstep/autograd/engine/engine.h>
#include <lockstep/autograd/engine/tensor_impl.h>
#include <lockstep/autograd/factories.h>
#include <lockstep/base/environment.h>
#include <lockstep/comm/core/options.h>
#include <lockstep/reducer/fully_sharded/sharded_parameters.h>

namespace lockstep::detail {
namespace {

/// Three units are whole at a time, and each costs a round of negotiation.
std::size_t unit_bytes_for(std::size_t total_bytes) {
  return std::clamp<std::size_t>(total_bytes / 16, 1 << 20, 16 << 20);
}

int sharing_ranks(const Group& group, ParameterSharding sharding) {
  if (sharding == ParameterSharding::none) return 1;
  return sharding == ParameterSharding::hybrid ? group.local_size() : group.size();
}

void require_even_machines(const Group& group, ParameterSharding sharding) {
  if (sharding != ParameterSharding::hybrid) return;
  require_same_lines("Hybrid sharding", "machines", group,
                     {fmt::format("{} of the ranks on its machine", group.local_size())});
}

}  // namespace

std::shared_ptr<Gatherer> make_gatherer(const Group& group, const DdpOptions& options,
                                        bool is_on_gpu) {
  const bool is_hybrid = options.sharding == ParameterSharding::hybrid;
  require_even_machines(group, options.sharding);
  if (sharing_ranks(group, options.sharding) == 1) return nullptr;
  const int first = is_hybrid ? first_rank_on_machine(group) : 0;
  const Group sharing = duplicate_for_any_thread(group.split(first));
  // On one machine a round is only copying, for which no core is spare.
  const bool has_latency = on_any_rank(sharing, {is_on_gpu})[0] || node_count(sharing) > 1;
  const bool may_overlap = options.overlap && environment_number("LOCKSTEP_OVERLAP") != 0;
  return std::make_shared<Gatherer>(
      sharing,
      GathererOptions{.ranks_with_replicas = group.size(),
                      .is_first_replica = first == 0,
                      .overlaps = has_latency && !on_any_rank(sharing, {!may_overlap})[0],
                      .keeps_parameters = options.sharding == ParameterSharding::gradients});
}

bool can_shard(const Array& array, std::int64_t smallest) {
  return array.numel() >= std::max<std::int64_t>(smallest, 1) && covers_storage(array) &&
         !ArrayAccess::storage(array)->borrowed;
}

std::vector<bool> choose_sharded(const nn::Module& module,
                                 const std::vector<nn::NamedTensor>& parameters, const Group& group,
                                 const DdpOptions& options, std::string& problem) {
  std::map<std::shared_ptr<Storage>, int> users;
  for (const Tensors& tensors : {module.parameters(), module.buffers()}) {
    for (const Tensor& tensor : tensors) ++users[ArrayAccess::storage(tensor)];
  }
  const bool shards = sharing_ranks(group, options.sharding) > 1;
  std::vector<bool> chosen;
  for (const auto& [name, tensor] : parameters) {
    chosen.push_back(shards && can_shard(tensor, options.smallest_sharded) &&
                     users[ArrayAccess::storage(tensor)] == 1);
    if (!chosen.back() && has_sharded_storage(tensor)) {
      problem = fmt::format(
          "'{}' is sharded already, but these options would not shard it, or it shares its memory",
          name);
    }
    if (chosen.back() && tensor.grad().defined()) {
      problem = fmt::format("'{}' has a gradient, so call zero_grad() before sharding it", name);
    }
  }
  for (const Tensor& tensor : options.local) {
    if (has_sharded_storage(tensor)) problem = "DdpOptions::local lists a sharded parameter";
  }
  return chosen;
}

/// The gradient-ready hook of a sharded parameter. Its `.grad` is a sharded array too.
class ShardedParameters::Sink final : public GradientSink {
 public:
  Sink(ShardedParameters& owner, ShardKey key, nn::NamedTensor named, std::size_t position)
      : owner_(owner),
        key_(key),
        name_(std::move(named.name)),
        parameter_(named.tensor),
        empty_(zeros({0}, options_like(parameter_))),
        position_(position) {}

  const Tensor& parameter() const { return parameter_; }
  Tensor make_stand_in() const { return empty_.clone().requires_grad_(); }

  void attach(const std::shared_ptr<Synchronizer>& synchronizer) {
    synchronizer_ = synchronizer.get();
    impl_of(parameter_).sink = std::shared_ptr<GradientSink>(synchronizer, this);
  }

  void announce(Pass& pass, bool nested) override { stand_in().announce(pass, nested); }
  Array destination() override { return {}; }
  void count_step() override { stand_in().count_step(); }
  bool spans_ranks() const override { return true; }
  double mean_like_gradients(double own) const override {
    return stand_in().mean_like_gradients(own);
  }

  void receive(const Tensor& gradient) override {
    stand_in().receive(gradient.defined() ? empty_ : Tensor());
    if (!gradient.defined()) return;
    has_history_ = has_history_ || gradient.requires_grad();
    owner_.add_gradient(key_, array_of(gradient));
  }

  void gradient_replaced() override {
    if (parameter_.grad().defined()) return;  // withdraw() will see the change.
    stand_in().parameter().set_grad({});
    if (owner_.gatherer_->sums().slices.erase(key_) > 0) owner_.gatherer_->count_change();
    shown_ = {};
    has_history_ = false;
  }

  void require_complete() const override {
    stand_in().require_complete();
    if (!owner_.gatherer_->sums().slices.contains(key_)) return;
    fail(
        "step: the gradient of '{}' has not been synchronised, since another rank's backward ran "
        "in no_sync()",
        name_);
  }

  /// Between passes `.grad` must be defined. It shows the sum so far, unless it has a settled part.
  void show_sum(const Array& sum) {
    shows_sum_ = !parameter_.grad().defined();
    if (shows_sum_) set_grad(sum.to(parameter_.dtype()));
    shown_ = parameter_.grad();
    shown_version_ = array_of(shown_).version();
  }

  /// Undoes show_sum(). A slice of the sum holds the gradients of all ranks so far, and some ranks
  /// may be passes ahead, so a change to it has no meaning.
  void withdraw() {
    const Tensor shown = std::exchange(shown_, {});
    if (!shown.defined()) return;
    if (!parameter_.grad().is_same(shown) || array_of(shown).version() != shown_version_) {
      synchronizer_->reducer().accumulator().mark_failed(fmt::format(
          "the sharded gradient of '{}' was changed while only partly synchronised. Change it "
          "after the last backward, or clear it with zero_grad()",
          name_));
    }
    if (shows_sum_) store_grad(impl_of(parameter_), {});
  }

  void settle(const Array& mean) {
    const Array slice = mean.to(parameter_.dtype());
    const Tensor grad = parameter_.grad();
    if (!grad.defined()) return set_grad(slice);
    // The user may have set a `.grad` that is whole, or that is sharded but not over these ranks.
    Shard* const earlier = shard_of(grad);
    const bool is_ours = earlier != nullptr && &earlier->ranks() == owner_.gatherer_.get();
    const Array sum = is_ours ? earlier->slice_to_write() : shard().own_part_of(grad).clone();
    map_into("Reducer", sum, functor::Add{}, sum, slice);
    if (!is_ours) set_grad(sum);
  }

  void keep_undifferentiable() const {
    if (has_history_ && parameter_.grad().defined())
      refuse_to_differentiate_grad(parameter_, name_);
  }

 private:
  ParameterSink& stand_in() const { return synchronizer_->sinks()[position_]; }
  Shard& shard() const { return *shard_of(parameter_); }

  void set_grad(const Array& slice) const {
    const std::uint64_t role = owner_.synchronisations_;
    store_grad(impl_of(parameter_), Tensor(shard().sibling(slice, parameter_.shape(), role)));
  }

  ShardedParameters& owner_;
  ShardKey key_;
  std::string name_;
  Tensor parameter_;
  Tensor empty_;
  std::size_t position_;  ///< The stand-in's index among the Synchronizer's parameters.
  Synchronizer* synchronizer_ = nullptr;

  Tensor shown_;  ///< The `.grad` that the last local pass left.
  std::uint64_t shown_version_ = 0;
  bool shows_sum_ = false;
  bool has_history_ = false;
};

ShardedParameters::ShardedParameters(std::shared_ptr<Gatherer> gatherer,
                                     std::vector<nn::NamedTensor>& parameters,
                                     const std::vector<bool>& chosen, const Group& group,
                                     const DdpOptions& options)
    : gatherer_(std::move(gatherer)) {
  if (gatherer_->group().size() < group.size()) {
    replicas_ = duplicate_for_any_thread(group.split(gatherer_->group().rank()));
  }
  std::vector<Array> arrays;
  std::size_t total_bytes = 0;
  for (std::size_t position = 0; position < parameters.size(); ++position) {
    if (!chosen[position]) continue;
    nn::NamedTensor& named = parameters[position];
    const Array& array = arrays.emplace_back(array_of(named.tensor));
    total_bytes += array.nbytes();
    gatherer_->take_over(array, sinks_.size());
    if (replicas_)
      replicas_->broadcast(slices_.emplace_back(named.name, local_part(array)).values, 0);
    sinks_.push_back(std::make_unique<Sink>(*this, sinks_.size(), named, position));
    named.tensor = sinks_.back()->make_stand_in();
  }
  unit_bytes_ = options.bucket_bytes > 0 ? options.bucket_bytes : unit_bytes_for(total_bytes);
  gatherer_->form_units(arrays, unit_bytes_);
  if (replicas_) replica_check_.emplace(slices_, options.checksum_interval, *replicas_);
  if (!arrays.empty()) empty_cache(arrays[0].device());
}

ShardedParameters::~ShardedParameters() {
  const auto warning = std::make_shared<std::once_flag>();
  for (const auto& sink : sinks_) impl_of(sink->parameter()).lost_wrapper = warning;
}

void ShardedParameters::attach(const std::shared_ptr<Synchronizer>& synchronizer) {
  for (const auto& sink : sinks_) sink->attach(synchronizer);
}

void ShardedParameters::begin_pass(const Pass& pass) {
  pass_weight_ = pass.weight();
  for (const auto& sink : sinks_) sink->withdraw();
}

void ShardedParameters::add_gradient(ShardKey key, const Array& gradient) {
  // The group's thread cannot gather, so it must not be given a view of a sharded weight.
  const Array plain = has_sharded_storage(gradient) ? gradient.clone() : gradient;
  const Array flat = plain.to(sum_dtype(plain)).contiguous().reshape({plain.numel()});
  const auto [unsent, is_first] = unsent_.try_emplace(key, flat);
  if (!is_first) unsent->second = map("Reducer", functor::Add{}, unsent->second, flat);
  unsent_bytes_ += flat.nbytes();
  if (unsent_bytes_ >= unit_bytes_) send_gradients();
}

void ShardedParameters::send_gradients() {
  unsent_bytes_ = 0;
  if (!unsent_.empty()) gatherer_->reduce(std::exchange(unsent_, {}), pass_weight_);
}

void ShardedParameters::end_pass(bool synchronises,
                                 const std::optional<std::string>& reason_to_abort) {
  has_ended_well_ = false;
  std::optional<WaitLimit> limit;
  if (reason_to_abort) limit.emplace(gatherer_->group(), seconds_to_show_up, *reason_to_abort);
  send_gradients();
  gatherer_->serve(synchronises ? ShardRequest::Kind::end_of_backward
                                : ShardRequest::Kind::end_of_local_pass);
  has_ended_well_ = true;
}

void ShardedParameters::show_sums() {
  for (const auto& [key, sum] : gatherer_->sums().slices) sinks_[key]->show_sum(sum);
}

void ShardedParameters::discard_sums() {
  if (has_ended_well_) gatherer_->sums() = {};  // Otherwise the group is broken for good.
}

void ShardedParameters::settle(double total_count) {
  if (!has_ended_well_) return;
  auto [means, unit] = std::exchange(gatherer_->sums(), {});
  if (total_count == 0) return;
  if (replica_check_) {
    sum_over_machines(means, unit / total_count);
  } else if (unit != total_count) {
    for (const auto& [key, sum] : means) {
      map_into("Reducer", sum, functor::Mul{}, sum, constant_beside(sum, unit / total_count));
    }
  }
  ++synchronisations_;
  for (const auto& [key, mean] : means) {
    sinks_[key]->settle(mean);
    sinks_[key]->keep_undifferentiable();
  }
  if (replica_check_) replica_check_->before_other_synchronisation("backward");
}

void ShardedParameters::sum_over_machines(ArraysByKey& sums, double scale) const {
  const Group& replicas = replicas_.value();
  std::vector<bool> is_used(sinks_.size());
  for (const auto& [key, sum] : sums) is_used[key] = true;
  is_used = on_any_rank(replicas, is_used);
  std::vector<Segment> segments;
  for (ShardKey key = 0; key < is_used.size(); ++key) {
    if (!is_used[key]) continue;
    const Array& like = slices_[key].values;
    if (!sums.contains(key)) sums[key] = Array::zeros(like.shape(), sum_dtype(like), like.device());
    segments.push_back({.array = sums[key], .weighted = true});
  }
  all_reduce_segments(replicas, segments, {.scale = scale, .count = 0});
}

void ShardedParameters::check_replicas(std::string_view op) const {
  // Asking for a slice brings it up to date.
  for (const auto& sink : sinks_) local_part(sink->parameter());
  if (replica_check_) replica_check_->compare(op);
}

}  // namespace lockstep::detail
