// The gates of an LSTM's cell in one pass. Backward computes them again, which is cheaper than
// keeping them in memory.
#include <lockstep/array/backend/compute.h>
#include <lockstep/array/cpu/kernels.h>
#include <lockstep/array/cpu/parallel.h>

namespace lockstep::detail::cpu {
namespace {

template <class T>
struct LstmUnit {
  /// The unit's four terms lie `width` apart.
  LstmUnit(const T* terms, std::int64_t width, T earlier)
      : input(math::sigmoid(terms[0])),
        forget(math::sigmoid(terms[width])),
        candidate(math::tanh(terms[2 * width])),
        output(math::sigmoid(terms[3 * width])),
        memory(forget * earlier + input * candidate),
        squashed(math::tanh(memory)) {}

  T input;
  T forget;
  T candidate;
  T output;
  T memory;
  T squashed;
};

/// Calls visit(index, index of the first term) for each unit of [rows, width].
template <class Visit>
void for_each_unit(const Array& memory, Visit visit) {
  for_each_item(memory.size(0), 16 * memory.size(1), [=, width = memory.size(1)](std::int64_t row) {
#pragma omp simd
    for (std::int64_t i = 0; i < width; ++i) visit(row * width + i, 4 * row * width + i);
  });
}

template <class T>
void step_units(const Array& terms, const Array& memory, const Output& hidden, const Output& next) {
  for_each_unit(memory, [width = memory.size(1), gates = terms.data<T>(),
                         earlier = memory.data<T>(), hiddens = hidden.data<T>(),
                         memories = next.data<T>()](std::int64_t i, std::int64_t first) {
    const LstmUnit<T> unit(gates + first, width, earlier[i]);
    hiddens[i] = unit.output * unit.squashed;
    memories[i] = unit.memory;
  });
}

template <class T>
void unit_gradients(const Array& hidden_grad, const Array& next_grad, const Array& terms,
                    const Array& memory, const Output& terms_grad, const Output& memory_grad) {
  using functor::SigmoidGrad;
  using functor::TanhGrad;
  for_each_unit(memory, [width = memory.size(1), gates = terms.data<T>(),
                         earlier = memory.data<T>(), of_hidden = hidden_grad.data<T>(),
                         of_next = next_grad.data<T>(), of_gates = terms_grad.data<T>(),
                         of_earlier = memory_grad.data<T>()](std::int64_t i, std::int64_t first) {
    const LstmUnit<T> unit(gates + first, width, earlier[i]);
    const T grad = of_next[i] + TanhGrad::of(of_hidden[i], unit.squashed) * unit.output;
    of_gates[first] = SigmoidGrad::of(grad * unit.candidate, unit.input);
    of_gates[first + width] = SigmoidGrad::of(grad * earlier[i], unit.forget);
    of_gates[first + 2 * width] = TanhGrad::of(grad * unit.input, unit.candidate);
    of_gates[first + 3 * width] = SigmoidGrad::of(of_hidden[i] * unit.squashed, unit.output);
    of_earlier[i] = grad * unit.forget;
  });
}

}  // namespace

void offer_lstm_cell(OpKernels& kernels) {
  kernels.lstm_cell.offer([](const char* op, const Array& terms, const Array& memory) {
    LstmStates next{empty_beside(memory, memory.shape()), empty_beside(memory, memory.shape())};
    launch(op, terms.dtype() == Dtype::float32 ? step_units<float> : step_units<double>, terms,
           memory, Output(next.hidden), Output(next.memory));
    return next;
  });
  kernels.lstm_cell_backward.offer([](const char* op, const Array& hidden_grad,
                                      const Array& memory_grad, const Array& terms,
                                      const Array& memory) {
    LstmGrads grads{empty_beside(terms, terms.shape()), empty_beside(memory, memory.shape())};
    launch(op, terms.dtype() == Dtype::float32 ? unit_gradients<float> : unit_gradients<double>,
           hidden_grad, memory_grad, terms, memory, Output(grads.terms), Output(grads.memory));
    return grads;
  });
}

}  // namespace lockstep::detail::cpu
