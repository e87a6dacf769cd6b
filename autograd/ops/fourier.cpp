// Discrete Fourier transforms, composed on one kernel: the complex transform along one dimension.
#include <algorithm>
#include <cmath>

#include <lockstep/autograd/ops/support.h>

namespace lockstep {

using namespace detail;

namespace {

/// As a map of pairs of reals, a transform has the one in the other direction as its transpose.
Tensor transform_along(const char* op, const Tensor& pairs, int dim, Direction direction) {
  const Direction opposite =
      direction == Direction::forward ? Direction::inverse : Direction::forward;
  return linear_map(
      op, pairs,
      [=](const Array& x) {
        return dispatch(op, &OpKernels::fft, direction, x.transpose(dim, -2)).transpose(dim, -2);
      },
      [=](const Tensor& grad, const Spec&) { return transform_along(op, grad, dim, opposite); });
}

/// Cut, or padded with zeros at the end.
Tensor with_length(const Tensor& x, int dim, std::int64_t length) {
  if (length <= x.size(dim)) return length == x.size(dim) ? x : x.slice(dim, 0, length);
  return cat({x, zeros(x.shape().with(dim, length - x.size(dim)), options_like(x))}, dim);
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
    std::size_t complex_dims = dims_.size();
    if (is_real_) --complex_dims;
    if (takes_reals) x = from_reals(x);
    for (std::size_t i = 0; i < complex_dims; ++i) {
      x = transform_along(op_, with_length(x, dims_[i], lengths_[i]), dims_[i], direction_);
    }
    if (is_real_ && !takes_reals) x = to_reals(x);
    const auto points = static_cast<double>(lengths_.numel());
    if (options.norm == FftNorm::ortho) x = x / std::sqrt(points);
    if (options.norm == (direction_ == Direction::forward ? FftNorm::forward : FftNorm::backward))
      x = x / points;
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

  std::int64_t real_length() const { return lengths_[dims_.size() - 1]; }

  /// The spectrum of reals is symmetric, so half of it is kept.
  Tensor from_reals(const Tensor& input) const {
    const Tensor x = with_length(input, dims_.back(), real_length());
    const Tensor spectrum =
        transform_along(op_, stack({x, zeros_like(x)}, -1), dims_.back(), direction_);
    return with_length(spectrum, dims_.back(), real_length() / 2 + 1).contiguous();
  }

  /// A frequency and its mirror image add the same real part, so each that has one counts twice.
  Tensor to_reals(const Tensor& half) const {
    const int dim = dims_.back();
    std::vector<double> counts(real_length() / 2 + 1, 2);
    counts.front() = 1;
    if (real_length() % 2 == 0) counts.back() = 1;
    const Tensor weights =
        along(tensor(counts, {std::ssize(counts)}, options_like(half)), dim, half.dim());
    const Tensor spectrum =
        with_length(with_length(half, dim, weights.numel()) * weights, dim, real_length());
    return transform_along(op_, spectrum, dim, direction_).select(-1, 0).contiguous();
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
