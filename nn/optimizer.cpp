#include <algorithm>
#include <cmath>
#include <typeinfo>
#include <unordered_set>

#include <lockstep/array/backend/compute.h>
#include <lockstep/array/core/format.h>
#include <lockstep/array/core/residency.h>
#include <lockstep/autograd/engine/sink.h>
#include <lockstep/autograd/engine/tensor_impl.h>
#include <lockstep/autograd/grad_mode.h>
#include <lockstep/base/environment.h>
#include <lockstep/base/hash.h>
#include <lockstep/base/scoped.h>
#include <lockstep/base/timeline.h>
#include <lockstep/nn/core/optimizer_state.h>
#include <lockstep/nn/core/update_batch.h>
#include <lockstep/nn/optimizer.h>

namespace lockstep::optim {
namespace {

using detail::fail;

double checked_rate(const char* op, double lr) {
  if (!std::isfinite(lr) || lr < 0)
    fail("{}: the learning rate must be at least 0, not {}", op, lr);
  return lr;
}

/// The float32 master weights of `weight`, given those of the last step, if any.
///
/// An element that no longer rounds to its weight has been changed from outside, and takes the
/// weight's value. Comparing values, unlike versions, gives the same answer after a resume.
Array current_master(const Tensor& kept, const Array& weight) {
  if (!kept.defined()) return weight.to(Dtype::float32).contiguous();
  constexpr const char* op = "Optimizer::step";
  Array master = detail::array_of(kept).to(weight.device()).to(Dtype::float32);
  const Array is_current =
      detail::map(op, detail::functor::Equal{}, master.to(weight.dtype()), weight);
  detail::map_into(op, master, detail::functor::Where{}, is_current, master, weight);
  return master;
}

/// Warns of a trained parameter that no wrapper synchronises. A module cannot notice a tensor that
/// is assigned to a member of the user's own, so only the optimizer can.
void warn_of_unwrapped(const Tensors& parameters) {
  const auto is_trained = [](const Tensor& parameter) { return parameter.grad().defined(); };
  const auto first = std::ranges::find_if(parameters, is_trained);
  if (first == parameters.end()) return;
  detail::warn(fmt::format(
      "step: DistributedDataParallel does not synchronise a parameter (shape {}) that this "
      "optimizer updates, so each rank trains its own. Register it before wrapping the module, and "
      "list it in DdpOptions::local if that is meant",
      first->shape()));
  for (const Tensor& parameter : parameters) detail::impl_of(parameter).is_known_local = true;
}

const Array& saved_array(const std::map<std::string, Array>& arrays, const std::string& name) {
  const auto entry = arrays.find(name);
  if (entry == arrays.end() || !entry->second.defined()) {
    detail::fail("load_state_dict: the optimizer's '{}' is missing", name);
  }
  return entry->second;
}

/// An optimizer may have taken steps before its parameter was sharded.
void cut_whole_state(std::map<std::string, Tensor>& state, const detail::Shard& shard,
                     const Shape& whole) {
  if (whole == Shape{shard.own_run().count}) return;
  for (auto& [name, tensor] : state) {
    if (tensor.defined() && tensor.shape() == whole) {
      tensor = Tensor(shard.own_part_of(tensor).clone());
    }
  }
}

template <class Element, class Range>
Array list_of(const Range& values) {
  return Array::from_vector<Element>({values.begin(), values.end()}, {std::ssize(values)});
}

}  // namespace

Optimizer::Optimizer(Tensors parameters, double lr) { add_group(std::move(parameters), lr); }
Optimizer::Optimizer(Optimizer&&) noexcept = default;
Optimizer& Optimizer::operator=(Optimizer&&) noexcept = default;
Optimizer::~Optimizer() = default;

void Optimizer::add_group(Tensors parameters, double lr) {
  checked_rate("Optimizer", lr);
  std::unordered_set<const void*> seen;
  for (const Member& member : members_) seen.insert(&detail::impl_of(member.parameter));
  for (std::size_t index = 0; index < parameters.size(); ++index) {
    const Tensor& parameter = parameters[index];
    if (!parameter.defined() || !parameter.is_leaf()) {
      fail("Optimizer: parameter {} is not a leaf, so it would never have a gradient", index);
    }
    if (!seen.insert(&detail::impl_of(parameter)).second) {
      fail("Optimizer: parameter {} (shape {}) is given twice", index, parameter.shape());
    }
  }
  for (Tensor& parameter : parameters) members_.push_back({std::move(parameter), rates_.size()});
  rates_.emplace_back();
  set_lr(rates_.size() - 1, lr);
}

void Optimizer::step() {
  const detail::Span span(detail::SpanKind::compute, "optimizer", "optimizer step");
  bool is_distributed = false;
  Tensors unwrapped;
  detail::for_each_with_leaf(members_, &Member::parameter, [&](const Member& member) {
    const detail::TensorImpl& leaf = detail::impl_of(member.parameter);
    if (const auto sink = leaf.sink.lock()) {
      sink->require_complete();
      is_distributed = is_distributed || sink->spans_ranks();
    } else if (!leaf.is_known_local) {
      unwrapped.push_back(member.parameter);
    }
  });
  if (is_distributed) warn_of_unwrapped(unwrapped);
  const NoGrad unrecorded;
  update_members();
  finish_step();
}

// A derived class may do anything with a parameter, such as take its norm.
bool Optimizer::takes_parameter_slices() const {
  const std::type_info& type = typeid(*this);
  return type == typeid(Sgd) || type == typeid(Adam) || type == typeid(AdamW) ||
         type == typeid(RMSprop);
}

detail::Shard* Optimizer::shard_to_update(const Member& member) const {
  detail::Shard* const shard = detail::shard_of(detail::array_of(member.parameter));
  return shard != nullptr && takes_parameter_slices() ? shard : nullptr;
}

void Optimizer::update_members() {
  // A derived class may read a weight as soon as its base has updated it, so it gets no batch.
  const std::type_info& type = typeid(*this);
  const bool is_fused = type == typeid(Sgd) || type == typeid(Adam) || type == typeid(AdamW);
  detail::UpdateBatch batch;
  const detail::Scoped batching(batch_, is_fused ? &batch : nullptr);
  try {
    detail::for_each_with_leaf(members_, &Member::parameter, [this](Member& member) {
      if (const auto sink = detail::impl_of(member.parameter).sink.lock()) sink->count_step();
      const Tensor grad = member.parameter.grad();
      if (!grad.defined()) return;
      const auto update_with = [&](const Tensor& values, const Tensor& gradient) {
        update_through_master({values, gradient, member.group, rates_[member.group].lr,
                               ++member.steps, member.state});
      };
      detail::Shard* const shard = shard_to_update(member);
      if (shard == nullptr) return update_with(member.parameter, grad);
      cut_whole_state(member.state, *shard, member.parameter.shape());
      const Tensor grad_slice(shard->own_part_of(grad));
      update_with(Tensor(shard->slice_to_write()), grad_slice);
    });
  } catch (...) {
    batch.flush();  // These parameters have counted the step.
    throw;
  }
  batch.flush();
}

/// Mixed precision: update() works on float32 master weights, which are then rounded to 16 bits.
void Optimizer::update_through_master(const Update& u) {
  if (!detail::has_master_weights(u.parameter.dtype())) return update(u);
  const Array weight = detail::array_of(u.parameter);
  const Array master = current_master(u.state[detail::master_name], weight);

  // update() finds only its own entries in the state.
  auto entry = u.state.extract(detail::master_name);
  entry.mapped() = Tensor(master);
  const detail::OnExit put_back([&] { u.state.insert(std::move(entry)); });
  {
    // The tensor stays the same one, since an optimizer may tell its parameters apart by that.
    const detail::Scoped unbatched(batch_, nullptr);
    const detail::Scoped<Array> widened(detail::impl_of(u.parameter).array, master);
    update({u.parameter, u.grad.to(Dtype::float32), u.group, u.lr, u.step, u.state});
  }
  // If update() kept parameter.to(Dtype::float32) as a master of its own, it has kept the parameter
  // itself, which is now 16-bit again.
  for (auto& [name, tensor] : u.state) {
    if (tensor.is_same(u.parameter)) tensor = Tensor(master);
  }
  weight.copy_(master);
}

void Optimizer::zero_grad() {
  detail::for_each_with_leaf(members_, &Member::parameter,
                             [](const Member& member) { member.parameter.set_grad({}); });
}

void Optimizer::set_lr(double lr) {
  reference_lr_ = checked_rate("set_lr", lr);
  if (given_reference_lr_ == 0) given_reference_lr_ = lr;
  // With no group above 0, the zeros are a point on a schedule, such as the start of a warm-up.
  const bool thaws = std::ranges::all_of(rates_, &Rate::is_frozen);
  for (Rate& rate : rates_) {
    if (thaws) rate.is_frozen = false;
    if (!rate.is_frozen) rate.lr = lr * rate.proportion;
  }
}

void Optimizer::set_lr(std::size_t group, double lr) {
  require_group("set_lr", group);
  rates_[group].lr = checked_rate("set_lr", lr);
  rates_[group].is_frozen = lr == 0;
  if (lr == 0) return;
  if (group == 0 || given_reference_lr_ == 0) reference_lr_ = given_reference_lr_ = lr;
  const double unit = reference_lr_ > 0 ? reference_lr_ : given_reference_lr_;
  for (Rate& rate : rates_) {
    if (rate.lr > 0) rate.proportion = rate.lr / unit;
  }
}

double Optimizer::lr(std::size_t group) const {
  require_group("lr", group);
  return rates_[group].lr;
}

Tensors Optimizer::parameters() const {
  Tensors parameters(members_.size());
  std::ranges::transform(members_, parameters.begin(), &Member::parameter);
  return parameters;
}

void Optimizer::require_group(const char* op, std::size_t group) const {
  if (group >= rates_.size()) fail("{}: there is no group {}, only {}", op, group, rates_.size());
}

std::map<std::string, Array> Optimizer::state_dict() const {
  std::map<std::string, Array> arrays{{"kind", list_of<std::uint8_t>(kind())}};
  std::vector<std::int64_t> steps;
  for (std::size_t index = 0; index < members_.size(); ++index) {
    const Member& member = members_[index];
    steps.push_back(member.steps);
    arrays.emplace(std::to_string(index) + ".shape",
                   list_of<std::int64_t>(member.parameter.shape()));
    detail::Shard* const shard = shard_to_update(member);
    const std::string prefix = detail::state_prefix(index);
    for (const auto& [name, tensor] : member.state) {
      if (!tensor.defined()) continue;
      if (shard == nullptr || tensor.shape() != Shape{shard->own_run().count}) {
        arrays.emplace(prefix + name, Array(tensor));
        continue;
      }
      const std::uint64_t role = detail::digest_with(std::hash<std::string>()(name), member.steps);
      arrays.emplace(prefix + name, shard->sibling(tensor, member.parameter.shape(), role));
    }
  }
  arrays["steps"] = list_of<std::int64_t>(steps);
  return arrays;
}

void Optimizer::load_state_dict(const std::map<std::string, Array>& arrays) {
  const auto letters = saved_array(arrays, "kind").to_vector<std::uint8_t>();
  if (const std::string saved(letters.begin(), letters.end()); saved != kind()) {
    detail::fail("load_state_dict: the state is of {}, but the optimizer is {}", saved, kind());
  }
  const auto steps = saved_array(arrays, "steps").to_vector<std::int64_t>();
  if (steps.size() != members_.size()) {
    detail::fail("load_state_dict: the state is of {} parameters, but the optimizer has {}",
                 steps.size(), members_.size());
  }

  std::vector<Member> loaded;
  for (std::size_t index = 0; index < members_.size(); ++index) {
    Member member{members_[index].parameter, members_[index].group, steps[index]};
    const Shape own = member.parameter.shape();
    const Shape shape(
        saved_array(arrays, fmt::format("{}.shape", index)).to_vector<std::int64_t>());
    if (shape != own) {
      detail::fail("load_state_dict: parameter {} has shape {}, but the optimizer's has {}", index,
                   shape, own);
    }
    const detail::Shard* const shard = shard_to_update(member);
    for (const auto& [name, array] : detail::state_of_parameter(arrays, index)) {
      const Array part = shard != nullptr && array.shape() == own ? shard->own_part_of(array)
                                                                  : detail::peek_whole(array);
      member.state[name.substr(detail::state_prefix(index).size())] =
          Tensor(part.to(member.parameter.device()).clone());
    }
    if (!detail::has_master_weights(member.parameter.dtype())) {
      member.state.erase(detail::master_name);
    }
    loaded.push_back(std::move(member));
  }
  members_ = std::move(loaded);
}

}  // namespace lockstep::optim

namespace lockstep::detail {

std::map<std::string, Array> reorder_optimizer_state(const std::map<std::string, Array>& arrays,
                                                     std::span<const std::size_t> positions) {
  std::map<std::string, Array> rest = arrays;
  std::map<std::string, Array> reordered;
  const auto carry_over = [&](const std::string& from, const std::string& to) {
    if (const auto entry = rest.extract(from)) reordered[to] = entry.mapped();
  };
  carry_over("kind", "kind");
  carry_over("steps", "steps");
  for (std::size_t index = 0; index < positions.size(); ++index) {
    const std::size_t saved = positions[index];
    carry_over(fmt::format("{}.shape", saved), fmt::format("{}.shape", index));
    for (const auto& [name, array] : state_of_parameter(arrays, saved)) {
      carry_over(name, state_prefix(index) + name.substr(state_prefix(saved).size()));
    }
  }
  if (!rest.empty()) {
    fail(
        "its parameters are in another order than when it was saved, and '{}' cannot follow them, "
        "since it is kept outside Update::state",
        rest.begin()->first);
  }
  const auto saved_steps = optim::saved_array(arrays, "steps").to_vector<std::int64_t>();
  std::vector<std::int64_t> steps;
  for (const std::size_t saved : positions) steps.push_back(saved_steps.at(saved));
  reordered["steps"] = optim::list_of<std::int64_t>(steps);
  return reordered;
}

}  // namespace lockstep::detail
