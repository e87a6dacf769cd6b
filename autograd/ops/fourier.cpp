// Discrete Fourier transforms, composed on one kernel: the transform along one dimension.
#include <algorithm>
#include <cmath>

#include <lockstep/autograd/ops/support.h>

namespace lockstep {

using namespace detail;

namespace {

Tensor transform_along(const char* op, const Tensor& input, const FftParams& params) {
  const std::int64_t points = input.size(params.dim);
  if (points > params.length)
    return transform_along(op, input.slice(params.dim, 0, params.length), params);
  FftParams transposed = params;
  transposed.direction =
      params.direction == Direction::forward ? Direction::inverse : Direction::forward;
  transposed.kept = points;
  std::swap(transposed.is_input_real, transposed.is_output_real);
  return linear_map(
      op, input, [=](const Array& x) { return dispatch(op, &OpKernels::fft, params, x); },
      [=](const Tensor& grad, const Spec&) { return transform_along(op, grad, transposed); });
}

void require_complex(const char* op, const Tensor& x) {
  require_same_float(op, x);
  if (x.dim() > 0 && x.size(-1) == 2) return;
  fail("{}: complex values are pairs along a last dimension of 2, but the shape is {}", op,
       x.shape());
}

enum class Signal { complex, real };

/// One call, with its dimensions and their lengths checked.
class Transform {
 public:
  /// `count` is the number of dimensions that the op transforms, or 0 if it takes any number.
  Transform(const char* op, Signal signal, Direction direction, std::size_t count)
      : op_(op), is_real_(signal == Signal::real), direction_(direction), count_(count) {}

  Tensor operator()(const Tensor& input, const FftOptions& options) {
    const bool takes_reals = is_real_ && direction_ == Direction::forward;
    takes_reals ? require_same_float(op_, input) : require_complex(op_, input);
    choose_dims(takes_reals ? input.shape() : input.shape().erased(input.dim() - 1), options);
    Tensor x = widened(input);
    // The last transform applies the factor of them all.
    double factor = 1;
    const auto points = static_cast<double>(lengths_.numel());
    if (options.norm == FftNorm::ortho) factor = 1 / std::sqrt(points);
    if (options.norm == (direction_ == Direction::forward ? FftNorm::forward : FftNorm::backward))
      factor = 1 / points;
    const std::size_t count = dims_.size();
    for (std::size_t step = 0; step < count; ++step) {
      // The real side is along the last of the dimensions, which a real input must begin with.
      const std::size_t index = takes_reals ? count - 1 - step : step;
      x = along_one_dim(x, index, step + 1 == count ? factor : 1);
    }
    return x.to(input.dtype());
  }

 private:
  void choose_dims(const Shape& shape, const FftOptions& options) {
    std::vector<std::int64_t> named = options.dim;
    if (named.empty()) {
      const std::size_t any = options.size.empty() ? shape.size() : options.size.size();
      for (auto left = static_cast<std::int64_t>(count_ > 0 ? count_ : any); left > 0; --left)
        named.push_back(-left);
    }
    if (named.empty() || (count_ == 1 && named.size() > 1) ||
        (!options.size.empty() && options.size.size() != named.size())) {
      fail("{}: {} sizes and {} dimensions do not fit values of shape {}", op_, options.size.size(),
           named.size(), shape);
    }
    for (std::size_t i = 0; i < named.size(); ++i) {
      const int dim = wrap_dim(op_, named[i], shape);
      if (std::ranges::count(dims_, dim) > 0) fail("{}: dimension {} is repeated", op_, dim);
      const bool is_halved = is_real_ && direction_ == Direction::inverse && i + 1 == named.size();
      const std::int64_t whole = is_halved ? 2 * (shape[dim] - 1) : shape[dim];
      const std::int64_t length =
          options.size.empty() || options.size[i] == -1 ? whole : options.size[i];
      if (length < 1)
        fail("{}: dimension {} of shape {} cannot have {} points", op_, dim, shape, length);
      dims_.push_back(dim);
      lengths_.push_back(length);
    }
  }

  /// The spectrum of reals is symmetric, so only half of it is made or read.
  Tensor along_one_dim(const Tensor& x, std::size_t index, double scale) const {
    const int dim = dims_[index];
    const std::int64_t length = lengths_[index];
    FftParams params{
        .dim = dim, .direction = direction_, .length = length, .kept = length, .scale = scale};
    if (!is_real_ || index + 1 < dims_.size()) return transform_along(op_, x, params);
    const std::int64_t half = length / 2 + 1;
    if (direction_ == Direction::forward) {
      params.is_input_real = true;
      params.kept = half;
      return transform_along(op_, x, params);
    }
    params.is_output_real = true;
    params.counts_mirror_images = true;
    return transform_along(op_, x.size(dim) > half ? x.slice(dim, 0, half) : x, params);
  }

  const char* op_;
  bool is_real_;
  Direction direction_;
  std::size_t count_;
  std::vector<int> dims_;
  Shape lengths_;
};

Tensor shift_halves(const char* op, const Tensor& x, const args::Dims& dims, int sign) {
  Shape shifts;
  for (const std::int64_t dim : dims.list)
    shifts.push_back(sign * (x.size(wrap_dim(op, dim, x.shape())) / 2));
  return x.roll(shifts, dims);
}

}  // namespace

Tensor fft(const args::Operand& x, const FftOptions& options) {
  return Transform("fft", Signal::complex, Direction::forward, 1)(x, options);
}

Tensor fft2(const args::Operand& x, const FftOptions& options) {
  return Transform("fft2", Signal::complex, Direction::forward, 2)(x, options);
}

Tensor fftn(const args::Operand& x, const FftOptions& options) {
  return Transform("fftn", Signal::complex, Direction::forward, 0)(x, options);
}

Tensor ifft(const args::Operand& x, const FftOptions& options) {
  return Transform("ifft", Signal::complex, Direction::inverse, 1)(x, options);
}

Tensor ifft2(const args::Operand& x, const FftOptions& options) {
  return Transform("ifft2", Signal::complex, Direction::inverse, 2)(x, options);
}

Tensor ifftn(const args::Operand& x, const FftOptions& options) {
  return Transform("ifftn", Signal::complex, Direction::inverse, 0)(x, options);
}

Tensor rfft(const args::Operand& x, const FftOptions& options) {
  return Transform("rfft", Signal::real, Direction::forward, 1)(x, options);
}

Tensor rfft2(const args::Operand& x, const FftOptions& options) {
  return Transform("rfft2", Signal::real, Direction::forward, 2)(x, options);
}

Tensor rfftn(const args::Operand& x, const FftOptions& options) {
  return Transform("rfftn", Signal::real, Direction::forward, 0)(x, options);
}

Tensor irfft(const args::Operand& x, const FftOptions& options) {
  return Transform("irfft", Signal::real, Direction::inverse, 1)(x, options);
}

Tensor irfft2(const args::Operand& x, const FftOptions& options) {
  return Transform("irfft2", Signal::real, Direction::inverse, 2)(x, options);
}

Tensor irfftn(const args::Operand& x, const FftOptions& options) {
  return Transform("irfftn", Signal::real, Direction::inverse, 0)(x, options);
}

Tensor fftshift(const args::Operand& x, const args::Dims& dims) {
  return shift_halves("fftshift", x, dims, 1);
}
Tensor ifftshift(const args::Operand& x, const args::Dims& dims) {
  return shift_halves("ifftshift", x, dims, -1);
}

Tensor complex_mul(const args::Operand& a, const Tensor& b) {
  require_complex("complex_mul", a);
  require_complex("complex_mul", b);
  const Tensors x = a.unbind(-1);
  const Tensors y = b.unbind(-1);
  return stack({x[0] * y[0] - x[1] * y[1], x[0] * y[1] + x[1] * y[0]}, -1);
}

}  // namespace lockstep
