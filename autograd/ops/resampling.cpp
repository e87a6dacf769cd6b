// Interpolation, sampling on a grid, and pixel shuffling.
#include <algorithm>
#include <array>
#include <cmath>

#include <lockstep/autograd/ops/pointwise.h>
#include <lockstep/autograd/ops/windows.h>

namespace lockstep {

using namespace detail;

// ---- interpolate --------------------------------------------------------------------------------

namespace {

/// How one dimension is resized. Interpolation is separable, so each is resized alone.
struct Resizing {
  /// PyTorch finds the nearest place in float32, which decides ties.
  std::int64_t nearest(std::int64_t place, bool is_exact) const {
    if (!is_exact && (to == from || to == 2 * from)) return place * from / to;
    const float centre = static_cast<float>(place) + (is_exact ? 0.5F : 0);
    return std::min(static_cast<std::int64_t>(centre * static_cast<float>(step)), from - 1);
  }

  double position(std::int64_t place, bool align_corners) const {
    const auto output = static_cast<double>(place);
    if (!align_corners) return (output + 0.5) * step - 0.5;
    return to > 1 ? output * static_cast<double>(from - 1) / static_cast<double>(to - 1) : 0;
  }

  std::int64_t from;
  std::int64_t to;
  double step;  ///< The input's elements for each of the output's.
};

/// Keys' cubic convolution kernel. `a` is -0.75 in PyTorch and OpenCV, and -0.5 in Pillow.
double cubic_weight(double distance, double a = -0.75) {
  if (distance <= 1) return ((a + 2) * distance - (a + 3)) * distance * distance + 1;
  return ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a;
}

/// A wide filter has many taps, so it is applied as a product with the matrix of all its weights.
Tensor resize_antialiased(const Tensor& x, int dim, const Resizing& resizing, bool is_linear) {
  const double width = std::max(resizing.step, 1.0);
  const double reach = is_linear ? width : 2 * width;
  std::vector<double> weights(resizing.to * resizing.from);
  for (std::int64_t i = 0; i < resizing.to; ++i) {
    const double centre = resizing.position(i, false);
    const auto end = std::min(static_cast<std::int64_t>(std::ceil(centre + reach)), resizing.from);
    for (auto j = static_cast<std::int64_t>(std::max(std::ceil(centre - reach), 0.0)); j < end;
         ++j) {
      const double distance = std::abs(static_cast<double>(j) - centre) / width;
      weights[i * resizing.from + j] = is_linear ? 1 - distance : cubic_weight(distance, -0.5);
    }
  }
  const Tensor matrix = tensor(weights, {resizing.to, resizing.from}, options_like(x));
  const Autocast in_own_dtype(false);
  return linear(x.transpose(dim, -1), matrix / matrix.sum(1, true)).transpose(dim, -1);
}

Tensor resize_dim(const Tensor& x, int dim, const Resizing& resizing,
                  const InterpolateOptions& options) {
  using enum InterpolationMode;
  constexpr const char* op = "interpolate";
  if (options.mode == nearest || options.mode == nearest_exact) {
    std::vector<std::int64_t> places(resizing.to);
    for (std::int64_t i = 0; i < resizing.to; ++i)
      places[i] = resizing.nearest(i, options.mode == nearest_exact);
    return select_places(op, x, dim, places);
  }
  if (resizing.to == resizing.from && (options.mode == linear || options.antialias)) return x;
  if (options.antialias) return resize_antialiased(x, dim, resizing, options.mode == linear);
  const int reach = options.mode == linear ? 1 : 2;
  std::vector<Tap> taps;
  for (std::int64_t i = 0; i < resizing.to; ++i) {
    double position = resizing.position(i, options.align_corners);
    if (options.mode == linear) position = std::max(position, 0.0);
    for (int tap = 1 - reach; tap <= reach; ++tap) {
      const double place = std::floor(position) + tap;
      const double distance = std::abs(position - place);
      taps.push_back(
          {std::clamp<std::int64_t>(static_cast<std::int64_t>(place), 0, resizing.from - 1), i,
           options.mode == linear ? 1 - distance : cubic_weight(distance)});
    }
  }
  return blend_places(op, x, dim, resizing.to, taps);
}

std::vector<Resizing> resizings_of(const Shape& input, const InterpolateOptions& options) {
  const std::size_t dims = input.size() - 2;
  const std::size_t given = options.size.size() + options.scale_factor.size();
  if (options.size.empty() == options.scale_factor.empty() || (given != 1 && given != dims)) {
    fail("interpolate: give shape {} either a size or a scale_factor, of 1 value or {}", input,
         dims);
  }
  std::vector<Resizing> resizings;
  for (std::size_t axis = 0; axis < dims; ++axis) {
    const auto from = static_cast<double>(input[2 + axis]);
    const double factor = options.size.empty() ? options.scale_factor[axis % given] : 0;
    const double to = options.size.empty() ? std::floor(from * factor)
                                           : static_cast<double>(options.size[axis % given]);
    if (!(to >= 1 && to <= INT32_MAX))
      fail("interpolate: dimension {} of shape {} cannot become {}", 2 + axis, input, to);
    resizings.push_back(
        {input[2 + axis], static_cast<std::int64_t>(to), factor > 0 ? 1 / factor : from / to});
  }
  return resizings;
}

}  // namespace

Tensor interpolate(const args::Operand& input, const InterpolateOptions& options) {
  using enum InterpolationMode;
  if (input.dim() < 3 || input.dim() > 5 || input.shape().erased(0).numel() == 0) {
    fail("interpolate: the input has shape {}, not [n, channels] and 1 to 3 more sizes",
         input.shape());
  }
  const bool blends = options.mode == linear || options.mode == cubic;
  if ((options.align_corners || options.antialias) &&
      (!blends || options.align_corners == options.antialias)) {
    fail("interpolate: align_corners or antialias, but not both, may go with linear and cubic");
  }
  const std::vector<Resizing> all = resizings_of(input.shape(), options);
  if (options.mode == area) {
    if (all.size() == 1) return adaptive_avg_pool1d(input, all[0].to);
    if (all.size() == 2) return adaptive_avg_pool2d(input, {all[0].to, all[1].to});
    return adaptive_avg_pool3d(input, {all[0].to, all[1].to, all[2].to});
  }
  if (blends) require_same_float("interpolate", input);
  Tensor x = blends ? widened(input) : Tensor(input);
  for (int dim = x.dim(); dim-- > 2;) x = resize_dim(x, dim, all[dim - 2], options);
  return unshared(x.to(input.dtype()), input);
}

// ---- grid_sample --------------------------------------------------------------------------------

namespace {

/// From coordinates between -1 and 1 to positions among `size` elements, as the padding moves them.
Tensor positions_of(const Tensor& coordinates, std::int64_t size,
                    const GridSampleOptions& options) {
  const double low = options.align_corners ? 0 : -0.5;
  const auto span = static_cast<double>(options.align_corners ? size - 1 : size);
  Tensor offsets = (coordinates + 1) * (span / 2);
  if (options.padding_mode == PaddingMode::zeros) return offsets + low;
  if (options.padding_mode == PaddingMode::reflect && span > 0) {
    offsets = fmod(abs(offsets), 2 * span);
    offsets = where(offsets > span, 2 * span - offsets, offsets);
  }
  return hardtanh(offsets + low, 0, static_cast<double>(size - 1));
}

/// sum + a b, in one pass.
Tensor add_product(const char* op, const Tensor& sum, const Tensor& a, const Tensor& b) {
  constexpr Partial by_sum{nothing, [](const At& at) { return at.grad; }};
  constexpr Partial by_a{reads_c, [](const At& at) { return at.grad * at.c; }};
  constexpr Partial by_b{reads_b, [](const At& at) { return at.grad * at.b; }};
  return pointwise({op, functor::AddScaled{}, by_sum, by_a, by_b}, {sum, a, b});
}

/// One neighbour of each sampled point.
struct Corner {
  Tensor place;  ///< In the flattened image.
  Tensor is_inside;
  Tensor weight;
};

/// Each dimension doubles the corners, unless only the nearest is wanted.
std::vector<Corner> corners_around(const Tensor& grid, const Shape& input,
                                   const GridSampleOptions& options) {
  const bool is_linear = options.mode == InterpolationMode::linear;
  const int dims = grid.dim() - 2;
  const Tensors coordinates = widened(grid).flatten(1, -2).split(1, -1);
  const auto scalar = [&](Dtype dtype, int value) {
    return full({}, value, {dtype, grid.device()});
  };
  std::vector<Corner> corners{
      {scalar(Dtype::int64, 0), scalar(Dtype::boolean, 1), scalar(coordinates[0].dtype(), 1)}};
  for (int axis = 0; axis < dims; ++axis) {
    const std::int64_t size = input[2 + axis];
    const Tensor position = positions_of(coordinates[dims - 1 - axis], size, options);
    const Tensor first = is_linear ? floor(position.detach()) : round(position.detach());
    std::vector<Corner> finer;
    for (int side = 0; side < (is_linear ? 2 : 1); ++side) {
      const Tensor is_inside = logical_and(first + side >= 0, first + side < size);
      const Tensor place = where(is_inside, first + side, 0).to(Dtype::int64);
      const Tensor fraction = is_linear ? position - first : position * 0;
      const Tensor weight = side == 0 ? 1 - fraction : fraction;
      for (const Corner& corner : corners) {
        finer.push_back({corner.place * size + place, logical_and(corner.is_inside, is_inside),
                         corner.weight * weight});
      }
    }
    corners = std::move(finer);
  }
  return corners;
}

}  // namespace

Tensor grid_sample(const args::Operand& input, const Tensor& grid, GridSampleOptions options) {
  constexpr const char* op = "grid_sample";
  require_same_float(op, input, {grid});
  const int dims = input.dim() - 2;
  if ((dims != 2 && dims != 3) || grid.dim() != input.dim() || grid.size(0) != input.size(0) ||
      grid.size(-1) != dims || input.shape().erased(0).numel() == 0) {
    fail("{}: an input of shape {} does not fit a grid of shape {}", op, input.shape(),
         grid.shape());
  }
  const bool is_linear = options.mode == InterpolationMode::linear;
  if ((!is_linear && options.mode != InterpolationMode::nearest) ||
      options.padding_mode == PaddingMode::circular) {
    fail("{}: the mode must be linear or nearest, and the padding must not be circular", op);
  }
  // Every corner that lies outside takes one more pixel, of zeros.
  const Tensor pixels = pad(widened(input).flatten(2).transpose(1, 2), {0, 0, 0, 1});
  Tensor sum;
  for (const Corner& corner : corners_around(grid, input.shape(), options)) {
    const Tensor place = where(corner.is_inside, corner.place, pixels.size(1) - 1);
    const Tensor values = take_along_dim(pixels, place, 1);
    sum = sum.defined() ? add_product(op, sum, values, corner.weight) : values * corner.weight;
  }
  return sum.unflatten(1, grid.shape().slice(1, 1 + dims)).movedim(-1, 1).to(input.dtype());
}

// ---- pixel_shuffle ------------------------------------------------------------------------------

Tensor pixel_shuffle(const args::Operand& input, std::int64_t factor) {
  if (input.dim() < 3 || factor < 1 || factor > INT32_MAX ||
      input.size(-3) % (factor * factor) != 0) {
    fail("pixel_shuffle: the channels of shape {} do not divide by the square of {}", input.shape(),
         factor);
  }
  const int first = input.dim() - 3;
  const Shape image{input.size(-3) / (factor * factor), input.size(-2) * factor,
                    input.size(-1) * factor};
  const Tensor blocks = input.reshape({input.shape().slice(0, first).numel(), image[0], factor,
                                       factor, input.size(-2), input.size(-1)});
  return unshared(
      blocks.permute({0, 1, 4, 2, 5, 3}).reshape(spliced(input.shape(), first, input.dim(), image)),
      input);
}

Tensor pixel_unshuffle(const args::Operand& input, std::int64_t factor) {
  if (input.dim() < 3 || factor < 1 || factor > INT32_MAX || input.size(-2) % factor != 0 ||
      input.size(-1) % factor != 0) {
    fail("pixel_unshuffle: the height and width of shape {} do not divide by {}", input.shape(),
         factor);
  }
  const int first = input.dim() - 3;
  const Shape image{input.size(-3) * factor * factor, input.size(-2) / factor,
                    input.size(-1) / factor};
  const Tensor blocks = input.reshape(
      {input.shape().slice(0, first).numel(), input.size(-3), image[1], factor, image[2], factor});
  return unshared(
      blocks.permute({0, 1, 3, 5, 2, 4}).reshape(spliced(input.shape(), first, input.dim(), image)),
      input);
}

}  // namespace lockstep
