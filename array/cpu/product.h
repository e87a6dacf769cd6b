// The product of two matrices: the core of GEMM, convolution and attention.
#pragma once

#include <cstdint>

#include <lockstep/array/array.h>

namespace lockstep::detail::cpu {

/// Elements in memory that someone else owns. One of the strides is 1.
template <class T>
struct Matrix {
  T* at(std::int64_t row, std::int64_t column) const {
    return first + row * row_stride + column * column_stride;
  }
  Matrix from(std::int64_t row, std::int64_t column) const {
    return {at(row, column), row_stride, column_stride};
  }
  Matrix transposed() const { return {first, column_stride, row_stride}; }

  T* first;
  std::int64_t row_stride;
  std::int64_t column_stride = 1;
};

/// c = start + a b, for [m, k] times [k, n]. No size is 0.
template <class T>
struct Product {
  /// The product that gives a block of c.
  Product part(std::int64_t row, std::int64_t column, std::int64_t rows,
               std::int64_t columns) const {
    return {a.from(row, 0),
            b.from(0, column),
            c.from(row, column),
            rows,
            columns,
            k,
            start.first != nullptr ? start.from(row, column) : start};
  }

  Matrix<T> a;
  Matrix<T> b;
  Matrix<T> c;  ///< With contiguous rows.
  std::int64_t m;
  std::int64_t n;
  std::int64_t k;
  /// c itself, or a bias with a row stride of 0. Rows are contiguous. Null stands for zeros.
  Matrix<T> start{nullptr, 0, 0};
};

/// Multiplies on this thread. Each element is summed in an order fixed by k alone, so its bits
/// depend neither on how a product is cut into parts, nor on strides or alignment.
template <class T>
void multiply_in_tiles(const Product<T>&);

/// Multiplies on as many threads as are free and worth waking, with the same bits on any number of
/// them. A long k is cut into pieces for pairwise summation.
template <class T>
void multiply(const Product<T>&);

/// The bits depend on the number of threads, unless a FixedSums lives.
void multiply_with_onednn(const Product<float>&);

/// Whether the processor has AVX-512 BF16, as all that have AMX do.
bool has_bfloat16_instructions();
/// For matrices of bfloat16, and float32 `sums`. It needs AVX-512, and is fast only with those
/// instructions. The bits depend on the processor and on the number of threads.
void multiply_bfloat16(const Array& a, const Array& b, const Array& sums);

/// The matrices in the last two dimensions of an array.
template <class T>
class Matrices {
 public:
  explicit Matrices(const Array& array)
      : first_(array.data<T>()), shape_(array.shape()), strides_(array.strides()) {}

  /// The stride of a dimension of size 1 is arbitrary, so it is replaced by 1.
  Matrix<T> at(std::int64_t batch) const {
    const std::size_t rows = shape_.size() - 2;
    const std::size_t columns = rows + 1;
    Matrix<T> matrix{first_, strides_[rows], shape_[columns] == 1 ? 1 : strides_[columns]};
    if (shape_[rows] == 1) matrix.row_stride = 1;
    for (std::size_t dim = rows; dim-- > 0;) {
      matrix.first += batch % shape_[dim] * strides_[dim];
      batch /= shape_[dim];
    }
    return matrix;
  }

 private:
  T* first_;
  Shape shape_;
  Shape strides_;
};

}  // namespace lockstep::detail::cpu
