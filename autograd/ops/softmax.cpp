#include <lockstep/array/backend/backend.h>
#include <lockstep/autograd/ops/support.h>

namespace lockstep {

using namespace detail;

namespace {

class SoftmaxRows final : public Builtin {
 public:
  SoftmaxRows(const char* op, Softmax kind) : Builtin(op), kind_(kind) {}

  Tensors forward(const Tensors& inputs) override {
    const Array input = contiguous_array(inputs[0]);
    const Tensor result(Array::empty(input.shape(), input.dtype(), input.device()));
    launch(op(), &Kernels::softmax, kind_, input, Output(result));
    save_for_backward({result});
    return {result};
  }

  Tensors backward(const Tensors& grads) override {
    const Tensor& grad = grads[0];
    const Tensor result = saved_tensors()[0];
    if (is_grad_enabled()) {
      if (kind_ == Softmax::log) return {grad - exp(result) * grad.sum(-1, true)};
      return {result * (grad - (grad * result).sum(-1, true))};
    }
    const Array input_grad = Array::empty(grad.shape(), grad.dtype(), grad.device());
    launch(op(), &Kernels::softmax_gradient, kind_, contiguous_array(grad), array_of(result),
           Output(input_grad));
    return {Tensor(input_grad)};
  }

 private:
  Softmax kind_;
};

Tensor softmax_along(const char* op, Softmax kind, const Tensor& given_input, int dim) {
  const Tensor input = autocast_up(given_input);
  require_same_float(op, input);
  if (wrap_dim(op, dim, input.shape()) == input.dim() - 1) return softmax_rows(op, kind, input);
  return softmax_rows(op, kind, input.transpose(dim, -1)).transpose(dim, -1);
}

}  // namespace

Tensor detail::softmax_rows(const char* op, Softmax kind, const Tensor& input) {
  return apply<SoftmaxRows>({widened(input)}, op, kind)[0].to(input.dtype());
}

Tensor softmax(const Tensor& input, int dim) {
  return softmax_along("softmax", Softmax::plain, input, dim);
}

Tensor log_softmax(const Tensor& input, int dim) {
  return softmax_along("log_softmax", Softmax::log, input, dim);
}

}  // namespace lockstep
