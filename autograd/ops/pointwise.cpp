#include <lockstep/autograd/engine/engine.h>
#include <lockstep/autograd/ops/pointwise.h>

namespace lockstep::detail {
namespace {

constexpr std::array partials{&Rule::by_a, &Rule::by_b, &Rule::by_c};
/// In the order of the bits of Reads.
constexpr std::array readable{&At::a, &At::b, &At::c, &At::result};

class Pointwise final : public Builtin {
 public:
  explicit Pointwise(const Rule& rule) : Builtin(rule.op), rule_(rule) {}

  Tensors forward(const Tensors& inputs) override {
    At at;
    for (std::size_t input = 0; input < inputs.size(); ++input) {
      require_defined(op(), inputs[input]);
      at.*readable[input] = inputs[input];
      if (needs_input_grad(input)) kept_ |= (rule_.*partials[input]).reads;
    }
    at.result = Tensor(map(op(), rule_.functor, at.a, at.b, at.c));

    Tensors kept;
    for (std::size_t bit = 0; bit < readable.size(); ++bit) {
      if (keeps(bit)) kept.push_back(at.*readable[bit]);
    }
    save_for_backward(std::move(kept));
    return {at.result};
  }

  Tensors backward(const Tensors& grads) override {
    At at{.grad = grads[0], .may_overwrite_grad = may_overwrite(grads[0])};
    const Tensors kept = saved_tensors();
    for (std::size_t bit = 0, next = 0; bit < readable.size(); ++bit) {
      if (keeps(bit)) at.*readable[bit] = kept[next++];
    }
    Tensors results(rule_.functor.arity);
    for (std::size_t input = 0; input < results.size(); ++input) {
      if (!needs_input_grad(input)) continue;
      results[input] = (rule_.*partials[input]).times_grad(at).to(input_spec(input).dtype);
    }
    return results;
  }

 private:
  bool keeps(std::size_t bit) const { return (kept_ >> bit & 1) != 0; }

  Rule rule_;
  unsigned kept_ = nothing;
};

}  // namespace

Tensor pointwise(const Rule& rule, const Tensors& operands) {
  return apply<Pointwise>(operands, rule)[0];
}

Tensor fused_slope(Functor functor, const At& at, const Tensor& x) {
  if (!at.may_overwrite_grad) return Tensor(map("backward", functor, at.grad, x));
  map_into("backward", at.grad, functor, at.grad, x);
  return at.grad;
}

}  // namespace lockstep::detail
