// A convolution ties three parts together: input, weight and output. Any two give the third, and
// each of those three maps is a derivative of the others.
#include <algorithm>
#include <array>

#include <lockstep/array/backend.h>
#include <lockstep/autograd/ops/images.h>

namespace lockstep {

using namespace detail;

namespace {

enum Part : std::size_t { input_part, weight_part, output_part, part_count };

using Parts = std::array<Array, part_count>;

struct Geometry {
  Window window;
  std::int64_t groups;
  std::array<Shape, part_count> shapes;
};

/// Patches are unfolded a few images at a time, so that they are still in the cache for the
/// product.
constexpr std::int64_t patch_elements = std::int64_t{1} << 18;

/// Fills in `wanted` from the other two parts, for one group. All have their channels last.
void solve_group(const char* op, Part wanted, const Window& window, const Array& input,
                 const Array& weight, const Array& output) {
  const Array filters = weight.reshape({weight.size(0), -1});
  const std::int64_t pixels = output.size(1) * output.size(2);
  const std::int64_t chunk = std::max<std::int64_t>(patch_elements / (pixels * filters.size(1)), 1);
  if (wanted == weight_part) filters.fill_(0);

  for (std::int64_t first = 0; first < input.size(0); first += chunk) {
    const Array images = input.slice(0, first, first + chunk);
    const Array results = output.slice(0, first, first + chunk).reshape({-1, output.size(3)});
    const Array patches = Array::empty({images.size(0), output.size(1), output.size(2),
                                        window.size[0], window.size[1], input.size(3)},
                                       input.dtype(), input.device());
    const Array rows = patches.reshape({results.size(0), filters.size(1)});
    if (wanted == input_part) {
      gemm_into(op, rows, results, filters);
      launch(op, &Kernels::fold, window, patches, Output(images));
      continue;
    }
    launch(op, &Kernels::unfold, window, images, Output(patches));
    if (wanted == output_part) {
      gemm_into(op, results, rows, filters.transpose(0, 1));
    } else {
      gemm_into(op, filters, results.transpose(0, 1), rows, Write::accumulate);
    }
  }
}

/// All parts are in PyTorch's shapes, and the wanted one is undefined.
Array solve_by_patches(const char* op, Part wanted, const Geometry& geometry, Parts parts) {
  const Array& known = parts[(wanted + 1) % part_count];
  const Shape& shape = geometry.shapes[wanted];
  parts[wanted] = channels_first(
      Array::empty({shape[0], shape[2], shape[3], shape[1]}, known.dtype(), known.device()));
  for (Array& part : parts) part = channels_last(part);
  for (std::int64_t group = 0; group < geometry.groups; ++group) {
    const auto share = [&](Part part, int dim) {
      const std::int64_t size = parts[part].size(dim) / geometry.groups;
      return parts[part].slice(dim, group * size, (group + 1) * size);
    };
    solve_group(op, wanted, geometry.window, share(input_part, 3), share(weight_part, 0),
                share(output_part, 3));
  }
  return channels_first(parts[wanted]);
}

/// With fewer pixels, transforming the filters costs more than it saves.
bool suits_3x3_kernels(const Geometry& geometry, const Array& known) {
  constexpr std::int64_t fewest_pixels = 256;
  const Window& window = geometry.window;
  const Shape& weight = geometry.shapes[weight_part];
  return known.dtype() == Dtype::float32 && has_fused_kernels(known.device()) &&
         geometry.groups == 1 && window.size == Window::Pair{3, 3} &&
         window.stride == Window::Pair{1, 1} && window.dilation == Window::Pair{1, 1} &&
         weight[0] % FusedKernels::channel_multiple == 0 &&
         weight[1] % FusedKernels::channel_multiple == 0 &&
         geometry.shapes[output_part].erased(1).numel() >= fewest_pixels &&
         geometry.shapes[input_part].numel() > 0;
}

Array solve_3x3(const char* op, Part wanted, const Geometry& geometry, const Parts& parts) {
  const Device device = parts[(wanted + 1) % part_count].device();
  const Shape& shape = geometry.shapes[wanted];
  const Window::Pair padding = geometry.window.padding;
  if (wanted == weight_part) {
    const Output filters(Array::empty({3, 3, shape[1], shape[0]}, Dtype::float32, device));
    launch(op, &FusedKernels::convolve_3x3_for_filters, padding, channels_last(parts[input_part]),
           channels_last(parts[output_part]), filters);
    return filters.permute({3, 2, 0, 1});
  }
  const Output images(
      Array::empty({shape[0], shape[2], shape[3], shape[1]}, Dtype::float32, device));
  if (wanted == output_part) {
    launch(op, &FusedKernels::convolve_3x3, padding, false, channels_last(parts[input_part]),
           parts[weight_part].permute({2, 3, 1, 0}).contiguous(), images);
  } else {
    launch(op, &FusedKernels::convolve_3x3, Window::Pair{2 - padding[0], 2 - padding[1]}, true,
           channels_last(parts[output_part]), parts[weight_part].permute({2, 3, 0, 1}).contiguous(),
           images);
  }
  return channels_first<Array>(images);
}

/// Takes all three parts, with the wanted one undefined.
class Convolution final : public Builtin {
 public:
  Convolution(const char* op, Part wanted, const Geometry& geometry)
      : Builtin(op), wanted_(wanted), geometry_(geometry) {}

  Tensors forward(const Tensors& inputs) override {
    Parts parts;
    Tensors saved(part_count);
    for (std::size_t part = 0; part < part_count; ++part) {
      if (part == wanted_) continue;
      parts[part] = array_of(inputs[part]);
      const std::size_t other = input_part + weight_part + output_part - part - wanted_;
      if (needs_input_grad(other)) saved[part] = inputs[part];
    }
    save_for_backward(saved);
    return {Tensor(suits_3x3_kernels(geometry_, parts[(wanted_ + 1) % part_count])
                       ? solve_3x3(op(), wanted_, geometry_, parts)
                       : solve_by_patches(op(), wanted_, geometry_, parts))};
  }

  Tensors backward(const Tensors& grads) override {
    Tensors results(part_count);
    for (const Part part : {input_part, weight_part, output_part}) {
      if (!needs_input_grad(part)) continue;
      Tensors others = saved_tensors();
      others[wanted_] = grads[0];
      others[part] = {};
      results[part] = apply<Convolution>(others, op(), part, geometry_)[0];
    }
    return results;
  }

 private:
  Part wanted_;
  Geometry geometry_;
};

void require_fit(const char* op, const Tensor& input, const Tensor& weight, std::int64_t groups,
                 bool transposed) {
  require_images(op, input);
  require_defined(op, weight);
  const bool fits = weight.dim() == 4 && weight.numel() > 0 && groups > 0 &&
                    weight.size(0) % groups == 0 &&
                    input.size(1) == (transposed ? weight.size(0) : weight.size(1) * groups);
  if (!fits) {
    fail("{}: an input of shape {} does not fit a weight of shape {} in {} groups", op,
         input.shape(), weight.shape(), groups);
  }
}

Tensor finish(const char* op, const Tensor& result, const Tensor& bias, Dtype dtype) {
  require_shape(op, "bias", bias, {result.size(1)});
  return (bias.defined() ? result + per_channel(bias, result) : result).to(dtype);
}

Tensor convolve(const char* op, const Tensor& given_input, const Tensor& given_weight,
                const Tensor& given_bias, const Conv2dOptions& options) {
  const Tensor input = autocast_down(given_input);
  const Tensor weight = autocast_down(given_weight);
  const Tensor bias = autocast_down(given_bias);
  require_fit(op, input, weight, options.groups, false);
  require_same_float(op, input, {weight, bias});
  const Window window = make_window(op, {weight.size(2), weight.size(3)}, options.stride,
                                    options.padding, options.dilation);
  const Shape output = slid_shape(op, input.shape(), window).with(1, weight.size(0));
  const Geometry geometry{window, options.groups, {input.shape(), weight.shape(), output}};
  const Tensors parts{widened(input), widened(weight), Tensor()};
  return finish(op, apply<Convolution>(parts, op, output_part, geometry)[0], bias, input.dtype());
}

}  // namespace

Tensor conv2d(const Tensor& input, const Tensor& weight, const Tensor& bias,
              Conv2dOptions options) {
  return convolve("conv2d", input, weight, bias, options);
}

Tensor conv1d(const Tensor& input, const Tensor& weight, const Tensor& bias,
              Conv1dOptions options) {
  require_defined("conv1d", input);
  require_defined("conv1d", weight);
  if (input.dim() != 3 || weight.dim() != 3) {
    fail("conv1d: the input and the weight have shapes {} and {}, but need three dimensions",
         input.shape(), weight.shape());
  }
  const Conv2dOptions one_row{
      {1, options.stride}, {0, options.padding}, {1, options.dilation}, options.groups};
  return convolve("conv1d", input.unsqueeze(2), weight.unsqueeze(2), bias, one_row).squeeze(2);
}

Tensor conv_transpose2d(const Tensor& given_input, const Tensor& given_weight,
                        const Tensor& given_bias, ConvTranspose2dOptions options) {
  const Tensor input = autocast_down(given_input);
  const Tensor weight = autocast_down(given_weight);
  const Tensor bias = autocast_down(given_bias);
  constexpr const char* op = "conv_transpose2d";
  require_fit(op, input, weight, options.groups, true);
  require_same_float(op, input, {weight, bias});
  const Window window = make_window(op, {weight.size(2), weight.size(3)}, options.stride,
                                    options.padding, options.dilation);
  Shape result = input.shape().with(1, weight.size(1) * options.groups);
  for (std::size_t axis = 0; axis < 2; ++axis) {
    const std::int64_t extra =
        axis == 0 ? options.output_padding.height : options.output_padding.width;
    if (extra < 0 || extra >= std::max(window.stride[axis], window.dilation[axis])) {
      fail("{}: output_padding {} must be at least 0, and below the stride {} or the dilation {}",
           op, extra, window.stride[axis], window.dilation[axis]);
    }
    std::int64_t& size = result[2 + axis];
    size = (size - 1) * window.stride[axis] - 2 * window.padding[axis] +
           (window.size[axis] - 1) * window.dilation[axis] + extra + 1;
    if (size < 1) {
      fail("{}: padding {} leaves nothing of shape {}", op, window.padding[axis], input.shape());
    }
  }
  const Geometry geometry{window, options.groups, {result, weight.shape(), input.shape()}};
  const Tensors parts{Tensor(), widened(weight), widened(input)};
  return finish(op, apply<Convolution>(parts, op, input_part, geometry)[0], bias, input.dtype());
}

}  // namespace lockstep
