// The composite kernels of an LSTM's cell.
#include <lockstep/array/backend/compute.h>
#include <lockstep/array/backend/op_kernels.h>

namespace lockstep::detail::composite {
namespace {

Array lstm_gate(const Array& terms, std::int64_t number) {
  const std::int64_t width = terms.size(1) / 4;
  return terms.slice(1, number * width, (number + 1) * width);
}

struct LstmStep {
  LstmStep(const char* op, const Array& terms, const Array& earlier)
      : input(map(op, functor::Sigmoid{}, lstm_gate(terms, 0))),
        forget(map(op, functor::Sigmoid{}, lstm_gate(terms, 1))),
        candidate(map(op, functor::Tanh{}, lstm_gate(terms, 2))),
        output(map(op, functor::Sigmoid{}, lstm_gate(terms, 3))),
        memory(map(op, functor::AddScaled{}, map(op, functor::Mul{}, forget, earlier), input,
                   candidate)),
        squashed(map(op, functor::Tanh{}, memory)) {}

  Array input;
  Array forget;
  Array candidate;
  Array output;
  Array memory;
  Array squashed;
};

}  // namespace

LstmStates lstm_cell(const char* op, const Array& terms, const Array& memory) {
  const LstmStep step(op, terms, memory);
  return {map(op, functor::Mul{}, step.output, step.squashed), step.memory};
}

LstmGrads lstm_cell_backward(const char* op, const Array& hidden_grad, const Array& memory_grad,
                             const Array& terms, const Array& memory) {
  const LstmStep step(op, terms, memory);
  const Array grad = map(op, functor::AddScaled{}, memory_grad,
                         map(op, functor::TanhGrad{}, hidden_grad, step.squashed), step.output);
  const Array terms_grad = empty_beside(terms, terms.shape());
  const auto store = [&](std::int64_t number, Functor slope, const Array& gate,
                         const Array& of_product, const Array& factor) {
    map_into(op, lstm_gate(terms_grad, number), slope, map(op, functor::Mul{}, of_product, factor),
             gate);
  };
  store(0, functor::SigmoidGrad{}, step.input, grad, step.candidate);
  store(1, functor::SigmoidGrad{}, step.forget, grad, memory);
  store(2, functor::TanhGrad{}, step.candidate, grad, step.input);
  store(3, functor::SigmoidGrad{}, step.output, hidden_grad, step.squashed);
  return {terms_grad, map(op, functor::Mul{}, grad, step.forget)};
}

}  // namespace lockstep::detail::composite
