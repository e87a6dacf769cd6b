// The fast path of element-wise ops: the functors that training spends its time in, on float32 and
// bfloat16 in any mixture, with vectorised access and 32-bit indices.
#include <array>
#include <limits>

#include <lockstep/array/cuda/kernels.h>
#include <lockstep/array/cuda/packs.cuh>

namespace lockstep::detail::cuda {
namespace {

/// The output and three operands, as rows that are contiguous or broadcast.
struct PackedRows {
  static constexpr int arrays = 4;
  static constexpr int outer_axes = 3;
  using Offsets = std::array<std::uint32_t, arrays>;

  __device__ Offsets starts(std::uint32_t row) const {
    Offsets found{};
    for (int axis = 0; axis < outer_axes; ++axis) {
      if (row == 0) break;
      const std::uint32_t place = row % sizes[axis];
      for (int i = 0; i < arrays; ++i) found[i] += place * strides[axis][i];
      row /= sizes[axis];
    }
    return found;
  }

  std::uint32_t length;
  std::uint32_t packs_in_row;
  std::array<std::uint32_t, outer_axes> sizes;
  std::array<Offsets, outer_axes> strides;
};

struct PackedOperand {
  enum class Kind { number, broadcast, contiguous };

  __device__ Pack load(std::uint32_t row_start, PackSpan span) const {
    if (kind == Kind::contiguous) return values.load(row_start + span.first, span.count);
    const float value = kind == Kind::number ? number : values.load_one(row_start);
    return make_pack([&](int /*place*/) { return value; });
  }

  Kind kind;
  float number;
  Packs values;
};

struct Identity : functor::Takes<1> {
  __device__ static float of(float x) { return x; }
};

template <class Chosen>
__global__ void map_packs(std::int64_t count, PackedRows rows, PackedOperand a, PackedOperand b,
                          PackedOperand c, Packs output) {
  for (const std::int64_t item : thread_items(count)) {
    const auto pack = static_cast<std::uint32_t>(item);
    const PackedRows::Offsets starts = rows.starts(pack / rows.packs_in_row);
    const PackSpan span(pack % rows.packs_in_row, rows.length);
    const Pack x = a.load(starts[1], span);
    const Pack y = Chosen::arity > 1 ? b.load(starts[2], span) : x;
    const Pack z = Chosen::arity > 2 ? c.load(starts[3], span) : x;
    output.store(starts[0] + span.first, span.count,
                 make_pack([&](int i) { return result_of<Chosen>(x[i], y[i], z[i]); }));
  }
}

using MapKernel = decltype(&map_packs<Identity>);

template <class... Members>
MapKernel kernel_among(Functor chosen) {
  for (const auto& [member, kernel] :
       {std::pair<Functor, MapKernel>(Members{}, map_packs<Members>)...}) {
    if (member.index == chosen.index) return kernel;
  }
  return nullptr;
}

MapKernel kernel_for(Functor chosen) {
  using namespace functor;
  return kernel_among<Add, Sub, Mul, Div, Neg, AddScaled, Lerp, Relu, ReluGrad, Gelu, GeluGrad,
                      GeluTanh, GeluTanhGrad, Silu, SiluGrad, Sigmoid, SigmoidGrad, Tanh, TanhGrad,
                      MulThree, DivisorGrad>(chosen);
}

bool is_in_memory(const Array& array) { return array.defined() && !is_host_number(array); }

bool suits_packs(const Array& array, std::int64_t inner_stride) {
  return !is_in_memory(array) ||
         (has_packs(array.dtype()) && inner_stride <= 1 &&
          extent(array.shape(), array.strides()) <= std::numeric_limits<std::int32_t>::max());
}

PackedOperand packed_operand(const Array& array, std::int64_t inner_stride) {
  using enum PackedOperand::Kind;
  if (!is_in_memory(array)) return {number, array.defined() ? array.item<float>() : 0, {}};
  return {inner_stride == 0 ? broadcast : contiguous, 0, Packs(array)};
}

bool try_to_launch(const Queue& queue, MapKernel kernel, const Array& a, const Array& b,
                   const Array& c, const Output& output) {
  if (kernel == nullptr || output.numel() == 0) return false;
  const Axes<4> axes(output.shape(), {output.strides(), a.strides(), b.strides(), c.strides()});
  const auto& [length, inner] = axes.axes[0];
  if (axes.depth > PackedRows::outer_axes + 1 || !suits_packs(output, inner[0]) ||
      !suits_packs(a, inner[1]) || !suits_packs(b, inner[2]) || !suits_packs(c, inner[3])) {
    return false;
  }
  PackedRows rows{static_cast<std::uint32_t>(length), static_cast<std::uint32_t>(packs_in(length))};
  for (std::size_t axis = 1; axis < axes.depth; ++axis) {
    rows.sizes[axis - 1] = static_cast<std::uint32_t>(axes.axes[axis].size);
    for (int i = 0; i < PackedRows::arrays; ++i) {
      rows.strides[axis - 1][i] = static_cast<std::uint32_t>(axes.axes[axis].strides[i]);
    }
  }
  launch_items(queue, kernel, output.numel() / length * packs_in(length), rows,
               packed_operand(a, inner[1]), packed_operand(b, inner[2]),
               packed_operand(c, inner[3]), Packs(output));
  return true;
}

}  // namespace

bool try_packed_map(const Queue& queue, Functor chosen, const Array& a, const Array& b,
                    const Array& c, const Output& output) {
  return try_to_launch(queue, kernel_for(chosen), a, b, c, output);
}

bool try_packed_copy(const Queue& queue, const Array& source, const Output& output) {
  return try_to_launch(queue, map_packs<Identity>, source, {}, {}, output);
}

}  // namespace lockstep::detail::cuda
