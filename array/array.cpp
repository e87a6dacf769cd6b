// Making arrays, and moving values into and out of them.
#include <cstring>
#include <utility>

#include <lockstep/array/array.h>
#include <lockstep/array/backend/backend.h>
#include <lockstep/array/backend/compute.h>
#include <lockstep/array/backend/transfer.h>
#include <lockstep/array/core/access.h>
#include <lockstep/array/core/format.h>
#include <lockstep/array/core/geometry.h>
#include <lockstep/array/core/side_effect_log.h>

namespace lockstep {

using detail::fail;
using detail::Kernels;
using detail::launch;
using detail::Output;

Array Array::wrap(void* data, const Shape& shape, Dtype dtype, std::shared_ptr<void> owner,
                  Device device) {
  const std::size_t bytes = detail::checked_bytes(shape, dtype);
  if (data == nullptr && bytes > 0) fail("Array::wrap: a null pointer for shape {}", shape);
  if (reinterpret_cast<std::uintptr_t>(data) % size_of(dtype) != 0) {
    fail("Array::wrap: the address {} is not aligned for {}", data, dtype);
  }
  Array array;
  array.storage_ =
      std::make_shared<detail::Storage>(data, bytes, detail::resolve(device), std::move(owner));
  array.storage_->borrowed = true;
  array.shape_ = shape;
  array.strides_ = detail::contiguous_strides(shape);
  array.dtype_ = dtype;
  return array;
}

Array Array::empty(const Shape& shape, Dtype dtype, Device device) {
  const std::size_t bytes = detail::checked_bytes(shape, dtype);
  device = detail::resolve(device);
  std::shared_ptr<void> memory = detail::backend_of(device).allocator().allocate(bytes);
  void* data = memory.get();
  Array array = wrap(data, shape, dtype, std::move(memory), device);
  array.storage_->borrowed = false;
  return array;
}

Array Array::full(const Shape& shape, double value, Dtype dtype, Device device) {
  Array array = empty(shape, dtype, device);
  array.fill_(value);
  return array;
}

Array Array::zeros(const Shape& shape, Dtype dtype, Device device) {
  return full(shape, 0, dtype, device);
}

Array Array::copy_of(const void* values, std::size_t count, const Shape& shape, Dtype dtype) {
  if (detail::checked_bytes(shape, dtype) != count * size_of(dtype)) {
    fail("Array: shape {} needs {} values, but {} were given", shape, shape.numel(), count);
  }
  Array array = empty(shape, dtype);
  if (count > 0) std::memcpy(array.data(), values, array.nbytes());
  return array;
}

std::int64_t Array::size(int dim) const { return shape_[detail::wrap_dim("size", dim, shape_)]; }

std::int64_t Array::stride(int dim) const {
  return strides_[detail::wrap_dim("stride", dim, shape_)];
}

Device Array::device() const {
  detail::require_defined("device", *this);
  return storage_->device;
}

bool Array::is_contiguous() const {
  std::int64_t expected = 1;
  for (std::size_t dim = shape_.size(); dim-- > 0;) {
    if (shape_[dim] != 1 && strides_[dim] != expected) return numel() == 0;
    expected *= shape_[dim];
  }
  return true;
}

void* Array::address() const {
  detail::require_defined("data", *this);
  return storage_->data + offset_ * static_cast<std::int64_t>(size_of(dtype_));
}

std::uint64_t Array::version() const {
  detail::require_defined("version", *this);
  return storage_->version.load(std::memory_order_relaxed);
}

void Array::mark_changed() const {
  detail::require_defined("mark_changed", *this);
  if (detail::SideEffectLog* log = detail::SideEffectLog::current()) log->before_write(*this);
  storage_->version.fetch_add(1, std::memory_order_relaxed);
}

Array Array::contiguous() const {
  if (is_contiguous()) return *this;
  Array result = empty(shape_, dtype_, device());
  result.copy_(*this);
  return result;
}

Array Array::to(Dtype dtype) const {
  if (dtype == dtype_) return *this;
  Array result = detail::empty_like(*this, dtype);
  result.copy_(*this);
  return result;
}

Array Array::to(Device destination) const {
  if (detail::resolve(destination) == device()) return *this;
  return detail::send(*this, destination).receive();
}

Array Array::clone() const {
  Array result = detail::empty_like(*this, dtype_);
  result.copy_(*this);
  return result;
}

void Array::copy_(const Array& source) const {
  detail::require_distinct_elements("copy_", *this);
  detail::require_defined("copy_", source);
  launch("copy_", &Kernels::copy, detail::operand_for("copy_", source.to(device()), *this),
         Output(*this));
}

void Array::fill_(double value) const {
  detail::require_distinct_elements("fill_", *this);
  launch("fill_", &Kernels::fill, value, Output(*this));
}

void Array::read(void* destination, Dtype dtype) const {
  detail::require_defined("to_vector", *this);
  wrap(destination, shape_, dtype).copy_(*this);
}

void Array::read_item(void* destination, Dtype dtype) const {
  detail::require_defined("item", *this);
  if (numel() != 1) fail("item: shape {} has {} elements, not one", shape_, numel());
  read(destination, dtype);
}

}  // namespace lockstep
