#include <algorithm>
#include <optional>

#include <lockstep/array/backend/backend.h>
#include <lockstep/autograd/ops/convolution_parts.h>
#include <lockstep/autograd/ops/images.h>

namespace lockstep::detail::convolution {
namespace {

Array empty_channels_last(const Shape& shape, const Array& like) {
  return Array::empty({shape[0], shape[2], shape[3], shape[1]}, like.dtype(), like.device());
}

/// Patches are unfolded a few images at a time, so that they are still in the cache for the
/// product.
constexpr std::int64_t patch_elements = std::int64_t{1} << 18;

/// Fills in `wanted` from the other two parts, for one group. All have their channels last.
void solve_group(const char* op, Part wanted, const Window& window, const Array& input,
                 const Array& weight, const Array& output) {
  const Array filters = weight.reshape({weight.size(0), -1});
  if (window.size == Window::Pair{1, 1} && window.stride == window.size &&
      window.dilation == window.size && window.padding == Window::Pair{}) {
    // Each pixel is its own patch.
    const Array rows = input.reshape({-1, input.size(3)});
    const Array results = output.reshape({-1, output.size(3)});
    if (wanted == input_part) return gemm_into(op, rows, results, filters);
    if (wanted == output_part) return gemm_into(op, results, rows, filters.transpose(0, 1));
    return gemm_into(op, filters, results.transpose(0, 1), rows);
  }
  const std::int64_t pixels = output.size(1) * output.size(2);
  const std::int64_t chunk = std::max<std::int64_t>(patch_elements / (pixels * filters.size(1)), 1);
  std::optional<RunningSum> filter_sums;
  if (wanted == weight_part) filter_sums.emplace(op, filters);

  for (std::int64_t first = 0; first < input.size(0); first += chunk) {
    const Array images = input.slice(0, first, first + chunk);
    const Array results = output.slice(0, first, first + chunk).reshape({-1, output.size(3)});
    const Array patches = Array::empty({images.size(0), output.size(1), output.size(2),
                                        window.size[0], window.size[1], input.size(3)},
                                       input.dtype(), input.device());
    const Array rows = patches.reshape({results.size(0), filters.size(1)});
    if (wanted == input_part) {
      gemm_into(op, rows, results, filters);
      launch(op, &Kernels::col2im, window, patches, Output(images));
      continue;
    }
    launch(op, &Kernels::im2col, window, images, Output(patches));
    if (filter_sums) {
      gemm_into(op, filters, results.transpose(0, 1), rows, Write::accumulate);
      filter_sums->count_addition();
    } else {
      gemm_into(op, results, rows, filters.transpose(0, 1));
    }
  }
  if (filter_sums) filter_sums->finish();
}

Array solve_by_patches(const char* op, Part wanted, const Geometry& geometry, Parts parts) {
  const Array& known = parts[(wanted + 1) % part_count];
  parts[wanted] = channels_first(empty_channels_last(geometry.shapes[wanted], known));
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
  const Array& known = parts[(wanted + 1) % part_count];
  const Shape& shape = geometry.shapes[wanted];
  const Window::Pair padding = geometry.window.padding;
  if (wanted == weight_part) {
    const Output filters(Array::empty({3, 3, shape[1], shape[0]}, known.dtype(), known.device()));
    launch(op, &FusedKernels::convolve_3x3_for_filters, padding, channels_last(parts[input_part]),
           channels_last(parts[output_part]), filters);
    return filters.permute({3, 2, 0, 1});
  }
  const Output images(empty_channels_last(shape, known));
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

bool suits_channel_kernels(const Geometry& geometry, const Array& known) {
  const Shape& weight = geometry.shapes[weight_part];
  return has_fused_kernels(known.device()) && geometry.groups > 1 && weight[0] == geometry.groups &&
         weight[1] == 1;
}

Array solve_by_channels(const char* op, Part wanted, const Geometry& geometry, const Parts& parts) {
  const Array& known = parts[(wanted + 1) % part_count];
  const Shape& shape = geometry.shapes[wanted];
  if (wanted == weight_part) {
    const Output filters(
        Array::empty({1, shape[2], shape[3], shape[0]}, known.dtype(), known.device()));
    launch(op, &FusedKernels::convolve_channels_for_filters, geometry.window,
           channels_last(parts[input_part]), channels_last(parts[output_part]), filters);
    return filters.permute({3, 0, 1, 2});
  }
  const bool forwards = wanted == output_part;
  const Array images = empty_channels_last(shape, known);
  launch(op,
         forwards ? &FusedKernels::convolve_channels : &FusedKernels::convolve_channels_for_images,
         geometry.window, channels_last(parts[forwards ? input_part : output_part]),
         parts[weight_part].select(1, 0).permute({1, 2, 0}).contiguous(), Output(images));
  return channels_first(images);
}

/// Kernels::col2im and the depthwise kernels add a term for each tap to one accumulator.
bool sums_too_many_taps(Part wanted, const Geometry& geometry, const Array& known) {
  return known.dtype() == Dtype::float32 &&
         geometry.window.size[0] * geometry.window.size[1] > longest_float32_sum &&
         (wanted == input_part ||
          (wanted == output_part && suits_channel_kernels(geometry, known)));
}

}  // namespace

Array solve(const char* op, Part wanted, const Geometry& geometry, const Parts& parts) {
  const Array& known = parts[(wanted + 1) % part_count];
  if (sums_too_many_taps(wanted, geometry, known)) {
    Parts wide = parts;
    for (Array& part : wide) {
      if (part.defined()) part = part.to(Dtype::float64);
    }
    return solve(op, wanted, geometry, wide).to(Dtype::float32);
  }
  if (suits_3x3_kernels(geometry, known)) return solve_3x3(op, wanted, geometry, parts);
  if (suits_channel_kernels(geometry, known)) return solve_by_channels(op, wanted, geometry, parts);
  return solve_by_patches(op, wanted, geometry, parts);
}

}  // namespace lockstep::detail::convolution
