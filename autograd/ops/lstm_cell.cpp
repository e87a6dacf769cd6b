// The element-wise part of one step of an LSTM, as one op.
#include <lockstep/autograd/ops/support.h>

namespace lockstep::detail {
namespace {

Tensors lstm_formula(const Tensor& terms, const Tensor& memory) {
  const Tensors gates = terms.chunk(4, 1);
  const Tensor next = sigmoid(gates[1]) * memory + sigmoid(gates[0]) * tanh(gates[2]);
  return {sigmoid(gates[3]) * tanh(next), next};
}

struct LstmCell final : Builtin {
  LstmCell() : Builtin("LSTM") {}

  Tensors forward(const Tensors& inputs) override {
    save_for_backward(inputs);
    const LstmStates next = dispatch(op(), &OpKernels::lstm_cell, contiguous_array(inputs[0]),
                                     contiguous_array(inputs[1]));
    return {Tensor(next.hidden), Tensor(next.memory)};
  }

  Tensors backward(const Tensors& grads) override {
    const Tensors saved = saved_tensors();
    if (is_grad_enabled()) {
      const auto formula = [](const Tensors& in) { return stack(lstm_formula(in[0], in[1])); };
      return differentiate(formula, saved, stack(grads));
    }
    const LstmGrads found = dispatch(op(), &OpKernels::lstm_cell_backward,
                                     contiguous_array(grads[0]), contiguous_array(grads[1]),
                                     contiguous_array(saved[0]), contiguous_array(saved[1]));
    return {Tensor(found.terms), Tensor(found.memory)};
  }
};

}  // namespace

Tensors lstm_cell(const Tensor& terms, const Tensor& memory) {
  const bool is_fused =
      terms.dtype() == memory.dtype() && compute_dtype(terms.dtype()) == terms.dtype();
  return is_fused ? apply<LstmCell>({terms, memory}) : lstm_formula(terms, memory);
}

}  // namespace lockstep::detail
