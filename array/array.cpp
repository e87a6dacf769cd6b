// Array: making one, moving values into and out of it, its views, and printing.
#include <algorithm>
#include <bitset>
#include <cstring>
#include <ostream>
#include <utility>

#include <lockstep/array/array.h>
#include <lockstep/array/backend/backend.h>
#include <lockstep/array/backend/compute.h>
#include <lockstep/array/core/access.h>
#include <lockstep/array/core/format.h>
#include <lockstep/array/core/geometry.h>
#include <lockstep/array/core/residency.h>
#include <lockstep/array/core/side_effect_log.h>

namespace lockstep {

using detail::ArrayAccess;
using detail::fail;
using detail::Kernels;
using detail::launch;
using detail::Output;
using detail::wrap_dim;

Array Array::wrap(void* data, const Shape& shape, Dtype dtype, std::shared_ptr<void> owner,
                  Device device) {
  const std::size_t bytes = detail::checked_bytes(shape, dtype);
  if (data == nullptr && bytes > 0) fail("Array::wrap: a null pointer for shape {}", shape);
  if (reinterpret_cast<std::uintptr_t>(data) % size_of(dtype) != 0) {
    fail("Array::wrap: the address {} is not aligned for {}", data, dtype);
  }
  auto storage =
      std::make_shared<detail::Storage>(data, bytes, detail::resolve(device), std::move(owner));
  storage->borrowed = true;
  return ArrayAccess::whole(std::move(storage), shape, dtype);
}

namespace {

Array allocated(const Shape& shape, Dtype dtype, Device device,
                std::shared_ptr<void> (detail::CachingAllocator::*allocate)(std::size_t)) {
  const std::size_t bytes = detail::checked_bytes(shape, dtype);
  device = detail::resolve(device);
  std::shared_ptr<void> memory = (detail::backend_of(device).allocator().*allocate)(bytes);
  void* data = memory.get();
  return ArrayAccess::whole(
      std::make_shared<detail::Storage>(data, bytes, device, std::move(memory)), shape, dtype);
}

}  // namespace

Array Array::empty(const Shape& shape, Dtype dtype, Device device) {
  return allocated(shape, dtype, device, &detail::CachingAllocator::allocate);
}

Array detail::empty_once(const Shape& shape, Dtype dtype, Device device) {
  return allocated(shape, dtype, device, &CachingAllocator::allocate_once);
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
  if (storage_->source) storage_->source->make_resident(*storage_);
  return storage_->data + offset_ * static_cast<std::int64_t>(size_of(dtype_));
}

std::uint64_t Array::version() const {
  detail::require_defined("version", *this);
  return storage_->version.load(std::memory_order_relaxed);
}

void Array::mark_changed() const {
  detail::require_defined("mark_changed", *this);
  if (storage_->source) storage_->source->make_resident(*storage_);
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
  // The mark comes before the copy, since a device's thread reads the storage while it copies.
  std::shared_ptr<detail::Conversion> conversion;
  if (detail::has_sharded_storage(*this)) {
    result.storage_->source = conversion = std::make_shared<detail::Conversion>(*this, 0);
  }
  result.copy_(*this);
  if (conversion) conversion->copy_version = result.version();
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

Array Array::reshape(const Shape& shape) const {
  const Shape wanted = detail::resolve_reshape(shape_, shape);
  if (const auto strides = detail::reshaped_strides(shape_, strides_, wanted)) {
    return ArrayAccess::view(*this, wanted, *strides, offset_);
  }
  return ArrayAccess::view(contiguous(), wanted, detail::contiguous_strides(wanted), 0);
}

Array Array::permute(const Shape& dims) const {
  Shape shape;
  Shape strides;
  std::bitset<Shape::max_size> seen;
  for (const std::int64_t given : dims) {
    const int from = wrap_dim("permute", given, shape_);
    seen.set(from);
    shape.push_back(shape_[from]);
    strides.push_back(strides_[from]);
  }
  if (dims.size() != shape_.size() || seen.count() != shape_.size()) {
    fail("permute: {} does not name each dimension of shape {} once", dims, shape_);
  }
  return ArrayAccess::view(*this, shape, strides, offset_);
}

Array Array::transpose(int first, int second) const {
  first = wrap_dim("transpose", first, shape_);
  second = wrap_dim("transpose", second, shape_);
  Array view = *this;
  std::swap(view.shape_[first], view.shape_[second]);
  std::swap(view.strides_[first], view.strides_[second]);
  return view;
}

Array Array::slice(int dim, std::int64_t begin, std::int64_t end, std::int64_t step) const {
  dim = wrap_dim("slice", dim, shape_);
  if (step < 1) fail("slice: the step must be positive, not {}", step);
  // As in Python: a negative bound counts from the end, and one out of range is clamped.
  const auto resolve = [size = shape_[dim]](std::int64_t bound) {
    return std::clamp<std::int64_t>(bound < 0 ? bound + size : bound, 0, size);
  };
  begin = resolve(begin);
  const std::int64_t span = resolve(end) - begin;
  if (span <= 0) return ArrayAccess::view(*this, shape_.with(dim, 0), strides_, offset_);
  step = std::min(step, span);
  return ArrayAccess::view(*this, shape_.with(dim, detail::divide_up(span, step)),
                           strides_.with(dim, strides_[dim] * step),
                           offset_ + begin * strides_[dim]);
}

Array Array::select(int dim, std::int64_t index) const {
  dim = wrap_dim("select", dim, shape_);
  if (index < -shape_[dim] || index >= shape_[dim]) {
    fail("select: index {} is outside dimension {} of shape {}", index, dim, shape_);
  }
  if (index < 0) index += shape_[dim];
  return ArrayAccess::view(*this, shape_.erased(dim), strides_.erased(dim),
                           offset_ + index * strides_[dim]);
}

Array Array::unsqueeze(int dim) const {
  const int places = this->dim() + 1;
  if (dim < -places || dim >= places) fail("unsqueeze: shape {} has no place {}", shape_, dim);
  if (dim < 0) dim += places;
  const std::int64_t stride = dim == this->dim() ? 1 : shape_[dim] * strides_[dim];
  return ArrayAccess::view(*this, shape_.inserted(dim, 1), strides_.inserted(dim, stride), offset_);
}

Array Array::expand(const Shape& shape) const {
  if (shape == shape_) return *this;
  if (shape.size() < shape_.size()) fail("expand: shape {} cannot become {}", shape_, shape);
  const std::size_t added = shape.size() - shape_.size();
  Shape wanted = shape;
  Shape strides;
  for (std::size_t place = 0; place < shape.size(); ++place) {
    const bool existed = place >= added;
    if (existed && wanted[place] == -1) wanted[place] = shape_[place - added];
    const bool kept = existed && wanted[place] == shape_[place - added];
    strides.push_back(kept ? strides_[place - added] : 0);
  }
  if (!detail::broadcasts_to(shape_, wanted)) {
    fail("expand: shape {} cannot become {}", shape_, shape);
  }
  detail::checked_bytes(wanted, dtype_);
  return ArrayAccess::view(*this, wanted, strides, offset_);
}

namespace {

constexpr std::int64_t most_elements_shown_whole = 1000;
constexpr std::int64_t edge = 3;

std::string element_text(const Array& element) {
  if (element.dtype() == Dtype::boolean) return element.item<bool>() ? "true" : "false";
  if (is_floating(element.dtype())) return fmt::format("{:.6g}", element.item<double>());
  return std::to_string(element.item<std::int64_t>());
}

std::string nested_text(const Array& array, std::size_t depth, bool abridged) {
  if (array.dim() == 0) return element_text(array);
  const std::string separator = array.dim() == 1 ? ", " : ",\n" + std::string(depth + 1, ' ');
  const std::int64_t count = array.size(0);
  std::string text = "[";
  for (std::int64_t index = 0; index < count; ++index) {
    if (index > 0) text += separator;
    if (abridged && index == edge && count > 2 * edge) {
      text += "..." + separator;
      index = count - edge;
    }
    text += nested_text(array.select(0, index), depth + 1, abridged);
  }
  return text + "]";
}

}  // namespace

std::string to_string(const Array& array) {
  if (!array.defined()) return "undefined";
  if (array.numel() == 0) return "[]";
  return nested_text(array.to(Device()), 0, array.numel() > most_elements_shown_whole);
}

std::ostream& operator<<(std::ostream& out, const Array& array) { return out << to_string(array); }

}  // namespace lockstep
