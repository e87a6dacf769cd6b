#include <lockstep/array/core/access.h>
#include <lockstep/autograd/ops/support.h>
#include <lockstep/comm/nccl/replica_sum.h>
#include <lockstep/nn/core/module_access.h>
#include <lockstep/reducer/ddp/followers.h>

namespace lockstep::detail {
namespace {

/// From a parameter to its copies on the other devices.
class Replicate final : public Builtin {
 public:
  explicit Replicate(Tensors copies) : Builtin("Replicate"), copies_(std::move(copies)) {
    node_of(*this).is_urgent = true;  // A bucket is waiting for it.
  }

  Tensors forward(const Tensors& /*inputs*/) override { return std::move(copies_); }

  Tensors backward(const Tensors& grads) override {
    const Device home = input_spec(0).device;
    if (!is_grad_enabled()) {
      return {Tensor(sum_across_devices(std::vector<Array>(grads.begin(), grads.end()), home))};
    }
    Tensor sum = grads[0].to(home);
    for (const Tensor& term : std::span(grads).subspan(1)) sum = sum + term.to(home);
    return {sum};
  }

 private:
  Tensors copies_;
};

void require_alike(const std::vector<nn::NamedTensor>& first,
                   const std::vector<nn::NamedTensor>& other) {
  const auto text = [](const std::vector<nn::NamedTensor>& all, std::size_t index) {
    if (index >= all.size()) return std::string("nothing more");
    const auto& [name, tensor] = all[index];
    return fmt::format("'{}' ({} {})", name, tensor.dtype(), tensor.shape());
  };
  for (std::size_t index = 0; index < std::max(first.size(), other.size()); ++index) {
    if (text(first, index) != text(other, index)) {
      fail("DataParallel: make() gave different modules: where one has {}, another has {}",
           text(first, index), text(other, index));
    }
    if (first[index].tensor.is_same(other[index].tensor)) {
      fail(
          "DataParallel: make() gave two modules the very same {}; each needs a clone() of its own",
          text(first, index));
    }
  }
}

}  // namespace

Followers::Followers(std::span<const std::unique_ptr<nn::Module>> modules,
                     std::span<const Device> devices) {
  const auto families_of = [&](auto list_tensors) {
    const std::vector<nn::NamedTensor> leaders = std::invoke(list_tensors, modules[0]);
    std::vector<Family> families(modules.size() > 1 ? leaders.size() : 0);
    for (const auto& module : modules.subspan(1)) {
      const std::vector<nn::NamedTensor> own = std::invoke(list_tensors, module);
      require_alike(leaders, own);
      for (std::size_t index = 0; index < own.size(); ++index) {
        families[index].leader = leaders[index].tensor;
        families[index].followers.push_back(own[index].tensor.requires_grad_(false));
      }
    }
    return families;
  };
  parameters_ = families_of(&nn::Module::named_parameters);
  buffers_ = families_of(&nn::Module::named_buffers);
  const auto syncs = ModuleAccess::buffer_syncs(*modules[0]);
  for (std::size_t index = 0; index < buffers_.size(); ++index) buffers_[index].sync = syncs[index];
  for (std::size_t index = 0; index < modules.size(); ++index) modules[index]->to(devices[index]);
}

bool Followers::Family::leader_has_news() const {
  return array_of(leader).version() != version_followed;
}

void Followers::Family::copy_news() {
  for (const Tensor& follower : followers) array_of(follower).copy_(array_of(leader));
  version_followed = array_of(leader).version();
}

void Followers::link_gradients(const Family& family) {
  if (family.leader.requires_grad() == family.followers[0].requires_grad()) return;
  const EnableGrad recording;
  const Tensors outputs = apply<Replicate>({family.leader}, family.followers);
  for (std::size_t index = 0; index < outputs.size(); ++index) {
    set_history(family.followers[index], history_of(outputs[index]));
    ++impl_of(family.followers[index]).recorded_writes;  // So that its views follow too.
  }
}

std::uint64_t Followers::sum_of_versions(const Family& family) {
  std::uint64_t sum = array_of(family.leader).version();
  for (const Tensor& follower : family.followers) sum += array_of(follower).version();
  return sum;
}

void Followers::follow() {
  for (Family& family : parameters_) {
    if (family.leader_has_news()) family.copy_news();
    link_gradients(family);
  }
  for (Family& family : buffers_) {
    if (!family.leader_has_news()) continue;
    family.copy_news();
    family.versions_merged = sum_of_versions(family);
  }
}

void Followers::note_forward(std::size_t replicas_that_ran) {
  followers_that_ran_ = std::max(followers_that_ran_, replicas_that_ran - 1);
  for (Family& family : buffers_) family.version_followed = array_of(family.leader).version();
}

void Followers::merge_buffers() {
  using enum nn::BufferSync;
  const std::size_t count = std::exchange(followers_that_ran_, 0);
  for (Family& family : buffers_) {
    // What the user has written since the forward pass stands.
    if (family.leader_has_news() || sum_of_versions(family) == family.versions_merged) continue;
    const nn::BufferSync sync = family.sync.value_or(rank_zero);
    if (sync == rank_zero || count == 0) {
      family.version_followed.reset();  // The leader's values stand.
      continue;
    }
    const NoGrad unrecorded;
    Tensor merged = sync == mean ? family.leader.to(Dtype::float64) : family.leader;
    for (const Tensor& follower : std::span(family.followers).first(count)) {
      const Tensor values = follower.to(merged.device());
      if (sync == mean) merged = merged + values;
      if (sync == min) merged = minimum(merged, values);
      if (sync == max) merged = maximum(merged, values);
    }
    preserve_for_graph(array_of(family.leader));
    family.leader.copy_(sync == mean ? merged / (count + 1) : merged);
  }
}

}  // namespace lockstep::detail
