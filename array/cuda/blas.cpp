// GEMM through cuBLAS, with split-K for long sums.
#include <algorithm>
#include <limits>
#include <utility>

#include <lockstep/array/backend/compute.h>
#include <lockstep/array/core/access.h>
#include <lockstep/array/core/format.h>
#include <lockstep/array/core/geometry.h>
#include <lockstep/array/cuda/kernels.h>
#include <lockstep/array/gpu.h>

namespace lockstep::detail::cuda {
namespace {

void check_blas(cublasStatus_t status, std::string_view what) {
  if (status != CUBLAS_STATUS_SUCCESS) fail("{}: {}", what, cublasGetStatusString(status));
}

int blas_size(std::int64_t size) {
  if (size > std::numeric_limits<int>::max()) {
    fail("matmul: a size or stride of {} is more than cuBLAS takes", size);
  }
  return static_cast<int>(size);
}

cudaDataType blas_type(Dtype dtype) {
  switch (dtype) {
    case Dtype::float16:
      return CUDA_R_16F;
    case Dtype::bfloat16:
      return CUDA_R_16BF;
    case Dtype::float32:
      return CUDA_R_32F;
    default:
      return CUDA_R_64F;
  }
}

cublasComputeType_t summing_type(Dtype operands) {
  if (operands == Dtype::float64) return CUBLAS_COMPUTE_64F;
  return operands == Dtype::float32 && tf32_allowed() ? CUBLAS_COMPUTE_32F_FAST_TF32
                                                      : CUBLAS_COMPUTE_32F;
}

/// alpha or beta, which cuBLAS reads as the type that it sums in.
class Factor {
 public:
  explicit Factor(float value) : narrow_(value), wide_(value) {}
  const void* as(cublasComputeType_t type) const {
    return type == CUBLAS_COMPUTE_64F ? static_cast<const void*>(&wide_) : &narrow_;
  }

 private:
  float narrow_;
  double wide_;
};

/// The transposes of an array's matrices, as cuBLAS describes them. It is column-major, so it sees
/// the transpose of a row-major matrix with no operation at all.
struct Transposes {
  explicit Transposes(const Array& array)
      : first(array.data<std::byte>()),
        element_bytes(static_cast<std::int64_t>(size_of(array.dtype()))),
        type(blas_type(array.dtype())) {
    const std::int64_t rows = array.size(-2);
    const std::int64_t columns = array.size(-1);
    // The stride of a dimension of size 1 means nothing, but cuBLAS checks it all the same.
    const std::int64_t row_pitch = rows == 1 ? columns : array.stride(-2);
    const std::int64_t column_pitch = columns == 1 ? rows : array.stride(-1);
    const bool row_major = (columns == 1 || array.stride(-1) == 1) && row_pitch >= columns;
    operation = row_major ? CUBLAS_OP_N : CUBLAS_OP_T;
    pitch = blas_size(row_major ? row_pitch : column_pitch);
  }
  void* at(std::int64_t offset) const { return first + offset * element_bytes; }

  std::byte* first;
  std::int64_t element_bytes;
  cudaDataType type;
  cublasOperation_t operation;
  int pitch;
};

Shape without_matrix(const Shape& sizes) { return sizes.slice(0, sizes.size() - 2); }

/// cuBLAS may sum all of k in one float32 accumulator, so a long k is split: its pieces are
/// multiplied as one batch, and their products are summed in double. This gives the length of a
/// piece, or k for no split. The products take an eighth of the larger operand's memory at most.
std::int64_t piece_length(const Array& a, const Array& output) {
  const std::int64_t k = a.size(-1);
  if (k <= longest_float32_sum || a.dtype() == Dtype::float64) return k;
  if (output.shape().size() == Shape::max_size) return k;  // There is no dimension for the pieces.
  constexpr std::int64_t unit = 1024;  // It also keeps each piece aligned for the fastest kernels.
  const std::int64_t narrower_side = std::min(output.size(-2), output.size(-1));
  const std::int64_t length = divide_up(16 * narrower_side, unit) * unit;
  return k >= 2 * length ? length : k;
}

/// cuBLAS keeps its fastest 16-bit kernels for rows that start at multiples of 16 bytes.
constexpr std::int64_t aligned_elements = 8;

/// Whether a product has so much arithmetic that copying its operands to align them pays.
bool is_worth_aligning(const Array& a, const Array& output) {
  return size_of(a.dtype()) == 2 && std::min({output.size(-2), output.size(-1), a.size(-1)}) >= 64;
}

bool has_aligned_rows(const Array& matrices) {
  return matrices.stride(-2) % aligned_elements == 0 &&
         reinterpret_cast<std::uintptr_t>(matrices.data()) % 16 == 0;
}

Array empty_with_aligned_rows(const Array& like) {
  const std::int64_t pitch = divide_up(like.size(-1), aligned_elements) * aligned_elements;
  return empty_beside(like, like.shape().with(like.dim() - 1, pitch)).slice(-1, 0, like.size(-1));
}

}  // namespace

Blas::Blas(const Queue& queue) : device_(queue.device) {
  const DeviceGuard guard(device_);
  cublasHandle_t handle = nullptr;
  check_blas(cublasCreate(&handle), "cublasCreate");
  handle_.reset(handle);
  check_blas(cublasSetStream(handle, queue.stream.get()), "cublasSetStream");
  // Otherwise the parts of a long sum may be added in the 16 bits of the output.
  check_blas(cublasSetMathMode(handle, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION),
             "cublasSetMathMode");
}

void Blas::multiply(const Array& a, const Array& b, Write write, const Array& output) const {
  const Transposes at(a);
  const Transposes bt(b);
  const Transposes ct(output);
  const int m = blas_size(output.size(-2));
  const int n = blas_size(output.size(-1));
  const int k = blas_size(a.size(-1));
  const cublasComputeType_t summing = summing_type(a.dtype());
  const Factor alpha(1);
  const Factor beta(write == Write::accumulate ? 1 : 0);

  // One call covers one evenly strided axis of the batch. It gets the longest, and we loop over the
  // others. Strides are in the order c, a, b.
  const Shape batch = without_matrix(output.shape());
  Axes<3> loops(batch, {without_matrix(output.strides()), without_matrix(a.strides()),
                        without_matrix(b.strides())});
  auto& longest = *std::ranges::max_element(loops.axes, {}, &Axes<3>::Axis::size);
  const int count = blas_size(std::exchange(longest.size, 1));
  const auto [c_stride, a_stride, b_stride] = longest.strides;

  const DeviceGuard guard(device_);
  const std::scoped_lock lock(mutex_);
  for (std::int64_t call = 0; call < batch.numel() / count; ++call) {
    const auto [c_offset, a_offset, b_offset] = loops.offsets(call);
    // c = a b, as c^T = b^T a^T.
    check_blas(cublasGemmStridedBatchedEx(
                   handle_.get(), bt.operation, at.operation, n, m, k, alpha.as(summing),  //
                   bt.at(b_offset), bt.type, bt.pitch, b_stride,                           //
                   at.at(a_offset), at.type, at.pitch, a_stride, beta.as(summing),         //
                   ct.at(c_offset), ct.type, ct.pitch, c_stride,                           //
                   count, summing, CUBLAS_GEMM_DEFAULT),
               "matmul");
  }
}

void CudaKernels::split_k_gemm(const Array& a, const Array& b, std::int64_t length, Write write,
                               const Output& output) const {
  const std::int64_t k = a.size(-1);
  const std::int64_t pieces = k / length;
  const auto in_pieces = [&](const Array& whole, int dim) {
    return ArrayAccess::view(whole, whole.shape().with(dim, length).inserted(0, pieces),
                             whole.strides().inserted(0, length * whole.stride(dim)),
                             ArrayAccess::offset(whole));
  };
  const Array products =
      Array::empty(output.shape().inserted(0, pieces), Dtype::float32, output.device());
  blas_.multiply(in_pieces(a, a.dim() - 1), in_pieces(b, b.dim() - 2), Write::overwrite, products);
  if (const std::int64_t covered = pieces * length; covered < k) {
    blas_.multiply(a.slice(-1, covered, k), b.slice(-2, covered, k), Write::accumulate,
                   products.select(0, 0));
  }

  const Output sums(Array::empty(output.shape(), Dtype::float32, output.device()));
  reduce(Reduce::sum, products.reshape({1, pieces, output.numel()}), sums);
  if (write == Write::accumulate) {
    map(functor::Add{}, Dtype::float32, output, sums, {}, output);
  } else {
    copy(sums, output);
  }
}

Array CudaKernels::with_aligned_rows(const Array& matrices) const {
  if (matrices.stride(-1) != 1 && matrices.stride(-2) == 1) {
    return with_aligned_rows(matrices.transpose(-1, -2)).transpose(-1, -2);
  }
  if (has_aligned_rows(matrices)) return matrices;
  Array padded = empty_with_aligned_rows(matrices);
  copy(matrices, Output(padded));
  return padded;
}

void CudaKernels::gemm(const Array& a, const Array& b, Write write, const Output& output) const {
  if (output.numel() == 0) return;
  if (!is_worth_aligning(a, output)) return plain_gemm(a, b, write, output);
  // An odd size, such as GPT-2's vocabulary of 50,257, is padded here.
  const bool is_direct = has_aligned_rows(output);
  const Output product(is_direct || write == Write::accumulate ? with_aligned_rows(output)
                                                               : empty_with_aligned_rows(output));
  plain_gemm(with_aligned_rows(a), with_aligned_rows(b), write, product);
  if (!is_direct) copy(product, output);
}

void CudaKernels::plain_gemm(const Array& a, const Array& b, Write write,
                             const Output& output) const {
  if (const std::int64_t length = piece_length(a, output); length < a.size(-1)) {
    split_k_gemm(a, b, length, write, output);
  } else if (a.size(-1) > 0) {
    blas_.multiply(a, b, write, output);
  } else if (write == Write::overwrite) {
    fill(0, output);
  }
}

}  // namespace lockstep::detail::cuda
