#pragma once

#include <torch/csrc/autograd/variable.h>
#include <torch/nn/module.h>

#include <memory>
#include <optional>
#include <string>
#include <unordered_set>
#include <vector>

#include <lockstep/interop/gradient_reducer.h>
#include <lockstep/interop/torch/placement.h>

namespace lockstep::detail::libtorch {

/// LibTorch calls it after each addition to `.grad()`. It stays through freezing and thawing.
inline auto& accumulation_hook(const at::Tensor& parameter) {
  return torch::autograd::impl::materialize_autograd_meta(parameter)->post_acc_grad_hooks_;
}

/// What the ranks share of a module: all but what `local` lists, and tied tensors once.
struct Replicated {
  Replicated(const torch::nn::Module& module, const std::vector<at::Tensor>& local) {
    try {
      collect(module, local);
    } catch (const Error& error) {
      problem = error.what();
    }
  }

  /// A collective. A problem on one rank makes it throw on all.
  std::unique_ptr<GradientReducer> make_reducer(const Group& group,
                                                const GradientReducerOptions& options) const {
    const int culprit = [&] {
      const Array rank = Array::full({}, problem ? group.rank() : group.size(), Dtype::int32);
      group.all_reduce(rank, ReduceOp::min);
      return rank.item<int>();
    }();
    if (problem) throw Error(*problem);
    if (culprit < group.size()) {
      throw Error(c10::str("DistributedDataParallel: rank ", culprit, " cannot wrap its module"));
    }
    return std::make_unique<GradientReducer>(named(parameters), group, options, named(buffers));
  }

  std::vector<Placement> parameters;
  std::vector<Placement> buffers;
  std::optional<std::string> problem;

 private:
  void collect(const torch::nn::Module& module, const std::vector<at::Tensor>& local) {
    std::unordered_set<const void*> kept_local;
    for (const at::Tensor& tensor : local) kept_local.insert(tensor.unsafeGetTensorImpl());
    std::unordered_set<const void*> seen;
    const auto is_new_and_shared = [&](const at::Tensor& tensor) {
      const void* identity = tensor.unsafeGetTensorImpl();
      return tensor.defined() && seen.insert(identity).second && kept_local.erase(identity) == 0;
    };

    for (const auto& item : module.named_parameters()) {
      if (!is_new_and_shared(item.value())) continue;
      if (!item->is_leaf() || accumulation_hook(item.value())) {
        throw Error(c10::str("DistributedDataParallel: '", item.key(), "' is ",
                             item->is_leaf() ? "already wrapped or hooked" : "not a leaf",
                             "; list it in DdpOptions::local"));
      }
      parameters.emplace_back(item.key(), item.value());
    }
    for (const auto& item : module.named_buffers()) {
      if (is_new_and_shared(item.value())) buffers.emplace_back(item.key(), item.value());
    }
    if (!kept_local.empty()) {
      throw Error(
          "DistributedDataParallel: DdpOptions::local lists a tensor that is not the module's");
    }
  }

  static std::vector<GradientReducer::Named> named(const std::vector<Placement>& placements) {
    std::vector<GradientReducer::Named> list;
    list.reserve(placements.size());
    for (const Placement& each : placements) list.push_back({each.label(), each.values()});
    return list;
  }
};

}  // namespace lockstep::detail::libtorch
