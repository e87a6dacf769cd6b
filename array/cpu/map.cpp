// Element-wise functors.
//
// Each functor is compiled only as a plain loop over contiguous rows of one type. Operands of other
// strides or dtypes reach that loop through small buffers that stay in the cache.
//
// This file is compiled alone, since its declarations change what a loop over std::sin() calls.
#include <cmath>

// clang-tidy reads this file with GCC's flags, but lacks the attribute.
#if defined(LOCKSTEP_HAS_LIBMVEC) && __has_cpp_attribute(gnu::simd)
// glibc declares the vector versions of its functions, which are in libmvec, only for -ffast-math.
// NOLINTBEGIN(readability-redundant-declaration,bugprone-macro-parentheses)
#define WITH_VECTORS(name, ...)                                                              \
  extern "C" [[gnu::simd("notinbranch")]] double name(double __VA_OPT__(, double)) noexcept; \
  extern "C" [[gnu::simd("notinbranch")]] float name##f(float __VA_OPT__(, float)) noexcept
// clang-format off
WITH_VECTORS(sin,); WITH_VECTORS(cos,); WITH_VECTORS(tan,); WITH_VECTORS(asin,); WITH_VECTORS(acos,);
WITH_VECTORS(atan,); WITH_VECTORS(sinh,); WITH_VECTORS(cosh,); WITH_VECTORS(asinh,); WITH_VECTORS(acosh,);
WITH_VECTORS(exp2,); WITH_VECTORS(log2,); WITH_VECTORS(log10,);
WITH_VECTORS(erf,); WITH_VECTORS(erfc,); WITH_VECTORS(pow, 2); WITH_VECTORS(atan2, 2); WITH_VECTORS(hypot, 2);
// clang-format on
// NOLINTEND(readability-redundant-declaration,bugprone-macro-parentheses)
#endif

#include <lockstep/array/core/dispatch.h>
#include <lockstep/array/cpu/kernels.h>
#include <lockstep/array/cpu/strided.h>

namespace lockstep::detail::cpu {
namespace {

constexpr std::size_t loop_arrays = 4;  // The output, and up to three operands.
constexpr std::int64_t buffer_elements = 2048;
/// A scalar operand is repeated this often in its buffer. More would crowd the L1 cache.
constexpr std::int64_t scalar_repeats = 128;

/// These also have a loop for a second operand that is one number in each row, as in x * scale.
using WithScalarLoop = functor::List<functor::Add, functor::Sub, functor::Mul, functor::Div>;

template <class... Members>
bool is_among(functor::List<Members...> /*list*/, Functor chosen) {
  return ((chosen.index == Functor(Members{}).index) || ...);
}

/// Their strides are 1, or 0 for such an operand.
using LoopBlocks = std::array<Block, loop_arrays>;
using Loop = void (*)(const LoopBlocks&, BlockShape);

template <class Chosen, class T>
void apply_to_rows(const LoopBlocks& given, BlockShape shape) {
  using Result = std::conditional_t<Chosen::domain == Domain::predicate, std::uint8_t, T>;
  const LoopBlocks blocks = given;
  for (std::int64_t row = 0; row < shape.rows; ++row) {
    Result* out = blocks[0].row<Result>(row);
    const T* a = blocks[1].row<T>(row);
    const T* b = blocks[2].row<T>(row);
    const T* c = blocks[3].row<T>(row);
    if constexpr (WithScalarLoop::has<Chosen>) {
      if (blocks[2].stride == 0) {
        const T number = *b;
#pragma omp simd
        for (std::int64_t i = 0; i < shape.length; ++i) out[i] = Chosen::of(a[i], number);
        continue;
      }
    }
#pragma omp simd
    for (std::int64_t i = 0; i < shape.length; ++i) {
      if constexpr (Chosen::arity == 1) out[i] = static_cast<Result>(Chosen::of(a[i]));
      if constexpr (Chosen::arity == 2) out[i] = static_cast<Result>(Chosen::of(a[i], b[i]));
      if constexpr (Chosen::arity == 3) out[i] = static_cast<Result>(Chosen::of(a[i], b[i], c[i]));
    }
  }
}

template <class Chosen, class T>
void plain_loop(const LoopBlocks& blocks, BlockShape shape) {
  if constexpr (std::is_integral_v<T> || calls_libm<Chosen, T>) {
    narrowly_vectorized([&blocks, shape] { apply_to_rows<Chosen, T>(blocks, shape); });
  } else {
    vectorized([&blocks, shape] { apply_to_rows<Chosen, T>(blocks, shape); });
  }
}

/// The maths library rounds differently for each width of vector. So that a result depends on
/// neither its place nor AVX-512, every element goes through a whole vector of 32 bytes.
template <class T>
void in_whole_vectors(Loop loop, int arity, const LoopBlocks& blocks, BlockShape shape) {
  constexpr std::int64_t lanes = 32 / sizeof(T);
  const std::int64_t whole = shape.length / lanes * lanes;
  loop(blocks, {shape.rows, whole});
  for (std::int64_t row = 0; whole < shape.length && row < shape.rows; ++row) {
    std::array<std::array<T, lanes>, loop_arrays> rest{};
    LoopBlocks padded;
    for (int i = 0; i <= arity; ++i) {
      padded[i].first = reinterpret_cast<std::byte*>(rest[i].data());
      for (std::int64_t lane = 0; i > 0 && lane < lanes; ++lane) {
        rest[i][lane] = blocks[i].row<T>(row)[std::min(whole + lane, shape.length - 1)];
      }
    }
    loop(padded, {1, lanes});
    std::copy_n(rest[0].begin(), shape.length - whole, blocks[0].row<T>(row) + whole);
  }
}

template <class Chosen>
struct WithSmallFmod : functor::Takes<2> {
  static auto of(auto a, auto b) { return Chosen::template with<functor::SmallFmod>(a, b); }
};

/// Both ways are exact, so a result does not depend on its neighbours.
template <class Chosen, class T>
void modulo_loop(const LoopBlocks& blocks, BlockShape shape) {
  std::int64_t suited = 0;
  vectorized([&suited, &blocks, shape] {
    for (std::int64_t row = 0; row < shape.rows; ++row) {
      const T* a = blocks[1].row<T>(row);
      const T* b = blocks[2].row<T>(row);
      int count = 0;
      for (std::int64_t i = 0; i < shape.length; ++i)
        count += int{functor::SmallFmod::suits(a[i], b[i])};
      suited += count;
    }
  });
  if (suited < shape.rows * shape.length) return apply_to_rows<Chosen, T>(blocks, shape);
  plain_loop<WithSmallFmod<Chosen>, T>(blocks, shape);
}

template <class Chosen, class T>
constexpr Loop loop_if_defined() {
  if constexpr (Chosen::domain == Domain::reals && std::is_integral_v<T>) {
    return nullptr;
  } else if constexpr (functor::WithModulo::has<Chosen> && std::is_floating_point_v<T>) {
    return modulo_loop<Chosen, T>;
  } else if constexpr (calls_libm<Chosen, T>) {
    return [](const LoopBlocks& blocks, BlockShape shape) {
      in_whole_vectors<T>(plain_loop<Chosen, T>, Chosen::arity, blocks, shape);
    };
  } else {
    return plain_loop<Chosen, T>;
  }
}

template <class... Members>
Loop find_loop(functor::List<Members...> /*all*/, Functor chosen, Dtype compute) {
  return for_compute_dtype(compute, [&]<class T>() {
    static constexpr std::array loops{loop_if_defined<Members, T>()...};
    return loops[chosen.index];
  });
}

/// Cuts one long row that has a scalar operand into short ones, which all read the same repeats.
void fold_row(LoopBlocks& blocks, int arity, BlockShape& shape) {
  const auto is_scalar = [](const Block& block) { return block.stride == 0; };
  if (shape.rows > 1 || shape.length % scalar_repeats != 0 ||
      std::none_of(&blocks[1], &blocks[1] + arity, is_scalar)) {
    return;
  }
  for (Block& block : blocks) block.row_stride = block.stride * scalar_repeats;
  shape = {shape.length / scalar_repeats, scalar_repeats};
}

/// Presents the blocks of one array to a loop as contiguous rows of the compute dtype.
class BufferedOperand {
 public:
  BufferedOperand(const Array& array, Dtype compute, bool allows_scalars = false)
      : dtype_(array.dtype()), compute_(compute), allows_scalars_(allows_scalars) {}

  Block read(Block block, BlockShape shape) {
    if (is_direct(block, shape)) return block;
    // An operand that repeats one row, or one whole block, is converted only once.
    const bool repeats_row = block.row_stride == 0 && !has_short_rows(shape);
    const Block buffered{buffer_.data(), 1, repeats_row ? 0 : shape.length};
    if (block.first != buffered_from_ || shape != buffered_shape_) {
      block_copy(dtype_, compute_)(block, buffered, {repeats_row ? 1 : shape.rows, shape.length});
      buffered_from_ = block.first;
      buffered_shape_ = shape;
    }
    return buffered;
  }

  Block begin_write(Block block, BlockShape shape) {
    return is_direct(block, shape) ? block : Block{buffer_.data(), 1, shape.length};
  }
  void end_write(Block block, BlockShape shape) {
    if (!is_direct(block, shape))
      block_copy(compute_, dtype_)({buffer_.data(), 1, shape.length}, block, shape);
  }

  /// Such rows would not fill a vector, so all the operands' rows are laid end to end.
  static bool has_short_rows(BlockShape shape) { return shape.length < 16 && shape.rows > 1; }

 private:
  bool is_direct(Block block, BlockShape shape) const {
    if (allows_scalars_ && block.stride == 0) return dtype_ == compute_ && !has_short_rows(shape);
    return dtype_ == compute_ && block.stride == 1 &&
           (!has_short_rows(shape) || block.row_stride == shape.length);
  }

  Dtype dtype_;
  Dtype compute_;
  bool allows_scalars_;
  const std::byte* buffered_from_ = nullptr;
  BlockShape buffered_shape_{};
  alignas(64) std::array<std::byte, buffer_elements * sizeof(double)> buffer_;
};

}  // namespace

void CpuKernels::map(Functor chosen, Dtype compute, const Array& a, const Array& b, const Array& c,
                     const Output& output) const {
  const Loop apply = find_loop(functor::All{}, chosen, compute);
  const BlockedWalk<loop_arrays> walk({&output, &a, &b, &c}, buffer_elements);
  walk.in_parallel([&](std::int64_t begin, std::int64_t end) {
    std::array<BufferedOperand, loop_arrays> buffered{
        {{output, chosen.domain == Domain::predicate ? Dtype::boolean : compute},
         {a, compute},
         {b, compute, is_among(WithScalarLoop{}, chosen)},
         {c, compute}}};
    walk.for_each_block(begin, end, [&](LoopBlocks blocks, BlockShape shape) {
      fold_row(blocks, chosen.arity, shape);
      LoopBlocks ready{buffered[0].begin_write(blocks[0], shape)};
      for (int i = 1; i <= chosen.arity; ++i) ready[i] = buffered[i].read(blocks[i], shape);
      apply(ready, BufferedOperand::has_short_rows(shape) ? BlockShape{1, shape.rows * shape.length}
                                                          : shape);
      buffered[0].end_write(blocks[0], shape);
    });
  });
}

}  // namespace lockstep::detail::cpu
