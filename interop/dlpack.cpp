#include <dlpack/dlpack.h>

#include <algorithm>
#include <array>
#include <memory>

#include <lockstep/array/core/access.h>
#include <lockstep/array/core/format.h>
#include <lockstep/array/core/geometry.h>
#include <lockstep/array/core/residency.h>
#include <lockstep/interop/dlpack.h>

namespace lockstep {
namespace {

constexpr std::uint8_t dlpack_bool = 6;  ///< kDLBool, which headers before 0.8 lack.

constexpr DLDataType dlpack_type(Dtype dtype) {
  std::uint8_t code = is_floating(dtype) ? kDLFloat : kDLInt;
  if (dtype == Dtype::boolean) code = dlpack_bool;
  if (dtype == Dtype::uint8) code = kDLUInt;
  if (dtype == Dtype::bfloat16) code = kDLBfloat;
  return {.code = code, .bits = static_cast<std::uint8_t>(8 * size_of(dtype)), .lanes = 1};
}

Dtype dtype_from(DLDataType type) {
  using enum Dtype;
  for (const Dtype dtype : {boolean, uint8, int32, int64, float16, bfloat16, float32, float64}) {
    const DLDataType own = dlpack_type(dtype);
    if (own.code == type.code && own.bits == type.bits && own.lanes == type.lanes) return dtype;
  }
  detail::fail("from_dlpack: no dtype has type code {}, {} bits and {} lanes", type.code, type.bits,
               type.lanes);
}

Device device_from(DLDevice device) {
  if (device.device_type == kDLCPU || device.device_type == kDLCUDAHost) return {};
  if (device.device_type == kDLCUDA) return fmt::format("cuda:{}", device.device_id);
  detail::fail("from_dlpack: device type {} is neither the CPU nor CUDA",
               static_cast<int>(device.device_type));
}

/// How many elements lie from the first to just past the last.
std::int64_t checked_extent(const Shape& shape, const Shape& strides) {
  std::int64_t extent = 1;
  for (std::size_t dim = 0; dim < shape.size(); ++dim) {
    std::int64_t reach = 0;
    if (strides[dim] < 0 || __builtin_mul_overflow(shape[dim] - 1, strides[dim], &reach) ||
        __builtin_add_overflow(extent, reach, &extent)) {
      detail::fail("from_dlpack: strides {} are negative or too large for shape {}", strides,
                   shape);
    }
  }
  return extent;
}

struct Exported {
  Array array;
  Shape shape = array.shape();
  Shape strides = array.strides();
  DLManagedTensor managed{};  // NOLINT(bugprone-invalid-enum-default-initialization): set next.
};

}  // namespace

Array from_dlpack(DLManagedTensor* managed) {
  if (managed == nullptr) detail::fail("from_dlpack: the tensor is null");
  const DLTensor& tensor = managed->dl_tensor;
  if (tensor.ndim < 0 || tensor.ndim > int{Shape::max_size}) {
    detail::fail("from_dlpack: {} dimensions are not from 0 to {}", tensor.ndim, Shape::max_size);
  }
  if (tensor.ndim > 0 && tensor.shape == nullptr) detail::fail("from_dlpack: the shape is null");
  const Shape shape(std::vector(tensor.shape, tensor.shape + tensor.ndim));
  const Dtype dtype = dtype_from(tensor.dtype);
  const bool is_empty = detail::checked_bytes(shape, dtype) == 0;

  Shape strides = detail::contiguous_strides(shape);
  for (std::size_t dim = 0; tensor.strides != nullptr && !is_empty && dim < shape.size(); ++dim) {
    if (shape[dim] > 1) strides[dim] = tensor.strides[dim];  // Otherwise it may be anything.
  }
  void* first = tensor.data ? static_cast<std::byte*>(tensor.data) + tensor.byte_offset : nullptr;
  const Array memory = Array::wrap(first, {is_empty ? 0 : checked_extent(shape, strides)}, dtype,
                                   {}, device_from(tensor.device));
  // Only now that nothing can be refused is the tensor ours.
  detail::ArrayAccess::storage(memory)->owner =
      std::shared_ptr<DLManagedTensor>(managed, [](DLManagedTensor* own) {
        if (own->deleter != nullptr) own->deleter(own);
      });
  return detail::ArrayAccess::view(memory, shape, strides, 0);
}

DLManagedTensor* to_dlpack(const Array& array) {
  detail::require_defined("to_dlpack", array);
  if (detail::has_sharded_storage(array)) {
    detail::fail("to_dlpack: the array (shape {}) is sharded, so export a clone()", array.shape());
  }
  const Device device = array.device();
  synchronize(device);
  auto exported = std::make_unique<Exported>(Exported{array});
  DLManagedTensor& managed = exported->managed;
  managed.dl_tensor = {.data = array.data(),
                       .device = device.kind() == Device::Kind::cuda
                                     ? DLDevice{kDLCUDA, device.index()}
                                     : DLDevice{kDLCPU, 0},
                       .ndim = array.dim(),
                       .dtype = dlpack_type(array.dtype()),
                       .shape = exported->shape.begin(),
                       .strides = exported->strides.begin()};
  managed.manager_ctx = exported.release();
  managed.deleter = [](DLManagedTensor* self) { delete static_cast<Exported*>(self->manager_ctx); };
  return &managed;
}

}  // namespace lockstep
