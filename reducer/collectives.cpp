// A collective is a linear map across the ranks, so its backward is the collective that is its
// transpose: all-gather and reduce-scatter, gather and scatter, all-reduce and itself.
#include <lockstep/autograd/ops/support.h>
#include <lockstep/reducer/collectives.h>

namespace lockstep {
namespace {

using detail::array_of;

/// Where a collective runs, and how the whole is cut into the ranks' parts.
struct Partition {
  Group group;
  int root = 0;
  int dim = 0;
  Group::Sizes sizes;  ///< Empty for even parts.
};

class Collective : public detail::Builtin {
 public:
  Collective(const char* op, Partition parts) : Builtin(op), parts_(std::move(parts)) {}
  bool communicates() const final { return true; }

 protected:
  bool is_root() const { return parts_.group.rank() == parts_.root; }
  Partition parts_;
};

/// If any rank records the collective then all must, or its backward would wait for them in vain.
template <class Kind>
Tensor run(const char* op, Tensor input, const Partition& parts) {
  detail::require_defined(op, input);
  if (is_grad_enabled()) {
    const Array recorded = Array::full({}, input.requires_grad(), Dtype::boolean);
    parts.group.all_reduce(recorded, ReduceOp::max);
    if (recorded.item<bool>() && !input.requires_grad() && is_floating(input.dtype())) {
      input = input.detach().requires_grad_();
    }
  }
  return apply<Kind>({input}, op, parts)[0];
}

/// A scalar is joined as one element.
Tensor joinable(const Tensor& part) {
  return part.defined() && part.dim() == 0 ? part.unsqueeze(0) : part;
}

struct AllReduce final : Collective {
  using Collective::Collective;
  Tensors forward(const Tensors& inputs) override {
    const Array sum = array_of(inputs[0]).clone();
    parts_.group.all_reduce(sum);
    return {Tensor(sum)};
  }
  Tensors backward(const Tensors& grads) override { return {all_reduce(grads[0], parts_.group)}; }
};

struct ReduceScatter final : Collective {
  using Collective::Collective;
  Tensors forward(const Tensors& inputs) override {
    return {
        Tensor(parts_.group.reduce_scatter(inputs[0], ReduceOp::sum, parts_.dim, parts_.sizes))};
  }
  Tensors backward(const Tensors& grads) override {
    return {all_gather(grads[0], parts_.group, parts_.dim)};
  }
};

struct AllGather final : Collective {
  using Collective::Collective;
  Tensors forward(const Tensors& inputs) override {
    auto [whole, sizes] = parts_.group.all_gather_with_sizes(inputs[0], parts_.dim);
    parts_.sizes = std::move(sizes);
    return {Tensor(whole)};
  }
  Tensors backward(const Tensors& grads) override {
    return {run<ReduceScatter>("reduce_scatter", grads[0], parts_)};
  }
};

struct ScatterToRanks final : Collective {
  using Collective::Collective;
  Tensors forward(const Tensors& inputs) override {
    return {Tensor(parts_.group.scatter(inputs[0], parts_.root, parts_.dim, parts_.sizes))};
  }
  Tensors backward(const Tensors& grads) override {
    const Tensor whole = gather(grads[0], parts_.group, parts_.root, parts_.dim);
    if (is_root()) return {whole};
    // Zeros, but with the history that a higher derivative needs to reach the collective.
    const detail::Spec& ignored = input_spec(0);
    return {zeros(ignored.shape, {ignored.dtype, ignored.device}) + whole.sum().to(ignored.dtype)};
  }
};

struct GatherToRoot final : Collective {
  using Collective::Collective;
  Tensors forward(const Tensors& inputs) override {
    auto [whole, sizes] = parts_.group.gather_with_sizes(inputs[0], parts_.root, parts_.dim);
    parts_.sizes = std::move(sizes);
    return {is_root() ? Tensor(whole) : inputs[0].slice(parts_.dim, 0, 0).clone()};
  }
  Tensors backward(const Tensors& grads) override {
    return {run<ScatterToRanks>("scatter", grads[0], parts_)};
  }
};

}  // namespace

Tensor all_gather(const Tensor& part, const Group& group, int dim) {
  return run<AllGather>("all_gather", joinable(part), {.group = group, .dim = dim});
}

Tensor all_reduce(const Tensor& term, const Group& group) {
  return run<AllReduce>("all_reduce", term, {.group = group});
}

Tensor reduce_scatter(const Tensor& term, const Group& group, int dim) {
  return run<ReduceScatter>("reduce_scatter", term, {.group = group, .dim = dim});
}

Tensor gather(const Tensor& part, const Group& group, int root, int dim) {
  return run<GatherToRoot>("gather", joinable(part), {group, root, dim});
}

Tensor scatter(const Tensor& whole, const Group& group, int root, int dim) {
  const bool is_given = group.rank() == root || (whole.defined() && is_floating(whole.dtype()));
  return run<ScatterToRanks>("scatter", is_given ? whole : zeros({0}), {group, root, dim});
}

}  // namespace lockstep
