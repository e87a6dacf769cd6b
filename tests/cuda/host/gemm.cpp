#include "gemm.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <vector>

namespace cuda_host {
namespace {

float from_bfloat16(std::uint16_t bits) { return std::bit_cast<float>(std::uint32_t{bits} << 16); }

std::uint16_t to_bfloat16(float value) {
  if (std::isnan(value)) return 0x7fff;
  const auto bits = std::bit_cast<std::uint32_t>(value);
  return static_cast<std::uint16_t>((bits + 0x7fff + ((bits >> 16) & 1)) >> 16);
}

/// TF32 keeps ten bits of the fraction.
float to_tf32(float value) {
  if (!std::isfinite(value)) return value;
  return std::bit_cast<float>((std::bit_cast<std::uint32_t>(value) + 0x1000) & ~0x1fffU);
}

template <class Element>
Element& element(const Matrices& matrices, std::int64_t offset) {
  return static_cast<Element*>(matrices.data)[offset];
}

double load(const Matrices& matrices, std::int64_t offset) {
  switch (matrices.type) {
    case CUDA_R_16F:
      return static_cast<double>(element<_Float16>(matrices, offset));
    case CUDA_R_16BF:
      return from_bfloat16(element<std::uint16_t>(matrices, offset));
    case CUDA_R_32F:
      return element<float>(matrices, offset);
    default:
      return element<double>(matrices, offset);
  }
}

void store(const Matrices& matrices, std::int64_t offset, double value) {
  switch (matrices.type) {
    case CUDA_R_16F:
      element<_Float16>(matrices, offset) = static_cast<_Float16>(value);
      break;
    case CUDA_R_16BF:
      element<std::uint16_t>(matrices, offset) = to_bfloat16(static_cast<float>(value));
      break;
    case CUDA_R_32F:
      element<float>(matrices, offset) = static_cast<float>(value);
      break;
    default:
      element<double>(matrices, offset) = value;
  }
}

std::int64_t offset_of(const Matrices& matrices, std::int64_t batch, std::int64_t row,
                       std::int64_t column) {
  return batch * matrices.stride + column * matrices.leading_dimension + row;
}

/// One matrix after its transposition, column by column with no gaps.
template <class Real>
std::vector<Real> pack(const Matrices& matrices, std::int64_t batch, bool as_tf32) {
  std::vector<Real> packed(matrices.rows * matrices.columns);
  for (std::int64_t column = 0; column < matrices.columns; ++column) {
    for (std::int64_t row = 0; row < matrices.rows; ++row) {
      const auto value = static_cast<Real>(load(matrices, offset_of(matrices, batch, row, column)));
      const std::int64_t place =
          matrices.is_transposed ? row * matrices.columns + column : column * matrices.rows + row;
      packed[place] = as_tf32 ? to_tf32(static_cast<float>(value)) : value;
    }
  }
  return packed;
}

template <class Real>
void multiply(const Gemm& gemm, std::int64_t batch) {
  const bool as_tf32 = gemm.compute == CUBLAS_COMPUTE_32F_FAST_TF32;
  const std::vector<Real> a = pack<Real>(gemm.a, batch, as_tf32);
  const std::vector<Real> b = pack<Real>(gemm.b, batch, as_tf32);
  const std::int64_t rows = gemm.c.rows;
  const std::int64_t depth = gemm.a.is_transposed ? gemm.a.rows : gemm.a.columns;

  std::vector<Real> sums(rows);
  for (std::int64_t column = 0; column < gemm.c.columns; ++column) {
    std::ranges::fill(sums, 0);
    for (std::int64_t inner = 0; inner < depth; ++inner) {
      const Real factor = b[column * depth + inner];
      for (std::int64_t row = 0; row < rows; ++row) sums[row] += a[inner * rows + row] * factor;
    }
    for (std::int64_t row = 0; row < rows; ++row) {
      const std::int64_t offset = offset_of(gemm.c, batch, row, column);
      // With a beta of zero, c need not hold numbers.
      const double kept = gemm.beta != 0 ? gemm.beta * load(gemm.c, offset) : 0;
      store(gemm.c, offset, gemm.alpha * sums[row] + kept);
    }
  }
}

}  // namespace

std::size_t size_of(cudaDataType type) {
  if (type == CUDA_R_64F) return sizeof(double);
  return type == CUDA_R_32F ? sizeof(float) : sizeof(std::uint16_t);
}

void run(const Gemm& gemm) {
  const auto multiply_one = gemm.compute == CUBLAS_COMPUTE_64F ? multiply<double> : multiply<float>;
  for (std::int64_t batch = 0; batch < gemm.batches; ++batch) multiply_one(gemm, batch);
}

}  // namespace cuda_host
