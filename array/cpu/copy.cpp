// Copies between any strides and dtypes.
#include <algorithm>
#include <cstdint>
#include <cstring>
#include <utility>

#include <lockstep/array/core/access.h>
#include <lockstep/array/core/dispatch.h>
#include <lockstep/array/cpu/kernels.h>
#include <lockstep/array/cpu/strided.h>
#include <lockstep/array/cpu/transpose.h>

namespace lockstep::detail::cpu {
namespace {

/// GCC does not vectorise loads of bool.
template <class T>
using Loaded = std::conditional_t<std::is_same_v<T, bool>, std::uint8_t, T>;

/// Whether each row starts at the same place in a cache line in both blocks. If not, the `rep
/// movsb` of the C library can take five times as long as a loop, as it does on Zen 3.
template <class T>
bool are_aligned_alike(Block from, Block to) {
  const std::uintptr_t distance =
      reinterpret_cast<std::uintptr_t>(to.first) - reinterpret_cast<std::uintptr_t>(from.first);
  return distance % 64 == 0 && (to.row_stride - from.row_stride) * sizeof(T) % 64 == 0;
}

template <class From, class To>
void copy_contiguous_rows(Block from, Block to, BlockShape shape) {
  if (std::is_same_v<From, To> && shape.length * sizeof(To) >= 1024 &&
      are_aligned_alike<To>(from, to)) {
    for (std::int64_t row = 0; row < shape.rows; ++row) {
      std::memmove(to.row<std::byte>(row * sizeof(To)), from.row<From>(row),
                   shape.length * sizeof(To));
    }
    return;
  }
  narrowly_vectorized([=] {
    for (std::int64_t row = 0; row < shape.rows; ++row) {
      const auto* source = from.row<Loaded<From>>(row);
      To* target = to.row<To>(row);
#pragma omp simd
      for (std::int64_t i = 0; i < shape.length; ++i) target[i] = convert_value<To>(source[i]);
    }
  });
}

/// Fills each row of `to` with the first element of that row of `from`.
template <class From, class To>
void fill_rows(Block from, Block to, BlockShape shape) {
  const auto fill = [=] {
    for (std::int64_t row = 0; row < shape.rows; ++row) {
      const To value = convert_value<To>(*from.row<From>(row));
      To* target = to.row<To>(row);
#pragma omp simd
      for (std::int64_t i = 0; i < shape.length; ++i) target[i] = value;
    }
  };
  // The other pairs of dtypes are rare, and not worth compiling for each instruction set.
  if constexpr (std::is_floating_point_v<From> && std::is_floating_point_v<To>) {
    if (shape.length >= 16) return vectorized(fill);
  }
  fill();
}

template <class From, class To>
void copy_block(Block from, Block to, BlockShape shape) {
  if (to.stride == 1 && from.stride == 1 && shape.length >= 4)
    return copy_contiguous_rows<From, To>(from, to, shape);
  if (to.stride == 1 && from.stride == 0 && shape.length >= 4)
    return fill_rows<From, To>(from, to, shape);
  if constexpr (std::is_same_v<From, To> && std::is_floating_point_v<To>) {
    if (std::min(shape.rows, shape.length) >= 4 && to.stride == 1 && from.row_stride == 1) {
      return transpose(from.row<To>(0), from.stride, to.row<To>(0), to.row_stride, shape.length,
                       shape.rows);
    }
    if (std::min(shape.rows, shape.length) >= 4 && from.stride == 1 && to.row_stride == 1) {
      return transpose(from.row<To>(0), from.row_stride, to.row<To>(0), to.stride, shape.rows,
                       shape.length);
    }
  }
  if (shape.length < std::min<std::int64_t>(shape.rows, 8)) {
    // The longer loop goes inside.
    std::swap(shape.rows, shape.length);
    for (Block* block : {&from, &to}) std::swap(block->stride, block->row_stride);
  }
  for (std::int64_t row = 0; row < shape.rows; ++row) {
    const From* source = from.row<From>(row);
    To* target = to.row<To>(row);
#pragma GCC unroll 2
    for (std::int64_t i = 0; i < shape.length; ++i)
      target[i * to.stride] = convert_value<To>(source[i * from.stride]);
  }
}

constexpr std::int64_t copied_together = 4096;

/// Whether the last dimension holds pairs of floats, such as complex values, that each lie where a
/// double could.
bool holds_aligned_pairs(const Array& x) {
  if (x.dtype() != Dtype::float32 || x.dim() < 2 || x.numel() == 0) return false;
  return x.size(-1) == 2 && x.stride(-1) == 1 &&
         reinterpret_cast<std::uintptr_t>(x.data<float>()) % sizeof(double) == 0 &&
         std::ranges::all_of(x.strides().erased(x.dim() - 1),
                             [](std::int64_t stride) { return stride % 2 == 0; });
}

Array pairs_as_doubles(const Array& x) {
  const Array firsts = x.select(-1, 0);
  Shape strides = firsts.strides();
  for (std::int64_t& stride : strides) stride /= 2;
  return ArrayAccess::view(Array::wrap(x.data<float>(), {}, Dtype::float64), firsts.shape(),
                           strides, 0);
}

}  // namespace

BlockCopy block_copy(Dtype from, Dtype to) {
  return for_dtype(from, [to]<class From>() {
    return for_dtype(to, []<class To>() -> BlockCopy { return copy_block<From, To>; });
  });
}

void CpuKernels::copy(const Array& source, const Output& output) const {
  if (holds_aligned_pairs(source) && holds_aligned_pairs(output) &&
      source.strides() != output.strides()) {
    // Rows of two are too short for a loop, but whole pairs can be transposed in registers.
    return copy(pairs_as_doubles(source), Output(pairs_as_doubles(output)));
  }
  const BlockCopy copy_one = block_copy(source.dtype(), output.dtype());
  const BlockedWalk<2> walk({&output, &source}, copied_together);
  walk.in_parallel([&](std::int64_t begin, std::int64_t end) {
    walk.for_each_block(begin, end, [&](const auto& blocks, BlockShape shape) {
      copy_one(blocks[1], blocks[0], shape);
    });
  });
}

void CpuKernels::fill(double value, const Output& output) const {
  const BlockCopy copy_one = block_copy(Dtype::float64, output.dtype());
  const Block constant{.first = reinterpret_cast<std::byte*>(&value)};
  if (output.dim() == 0) return copy_one(constant, {output.data<std::byte>()}, {1, 1});
  const BlockedWalk<1> walk({&output}, copied_together);
  walk.in_parallel([&](std::int64_t begin, std::int64_t end) {
    walk.for_each_block(begin, end, [&](const auto& blocks, BlockShape shape) {
      copy_one(constant, blocks[0], shape);
    });
  });
}

}  // namespace lockstep::detail::cpu
