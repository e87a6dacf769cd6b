#include <lockstep/array/backend/backend.h>
#include <lockstep/array/core/access.h>
#include <lockstep/comm/core/staging.h>

namespace lockstep::detail {
namespace {

/// The run of memory that holds all the elements. Packing them instead would take a kernel, which
/// would queue behind the device's later work.
Array extent_of(const Array& array) {
  std::int64_t length = 1;
  for (int dim = 0; dim < array.dim(); ++dim) length += (array.size(dim) - 1) * array.stride(dim);
  return ArrayAccess::view(array, {length}, {1}, ArrayAccess::offset(array));
}

}  // namespace

EventHandle record_beside(const Array& array) { return backend_of(array.device()).record(); }

void fill_from_host(const Array& fresh, const Array& host) {
  if (fresh.numel() > 0) backend_of(fresh.device()).upload(host.contiguous(), fresh);
}

HostCopy::HostCopy(const Payload& payload) : array_(payload.array) {
  if (array_.numel() == 0) {
    view_ = Array::empty(array_.shape(), array_.dtype());
  } else if (array_.device() == Device()) {
    view_ = array_;
  } else {
    borrowed_ = backend_of(array_.device()).borrow(extent_of(array_), payload.ready);
    view_ = ArrayAccess::view(borrowed_, array_.shape(), array_.strides(),
                              ArrayAccess::offset(borrowed_));
  }
  packed_ = view_.contiguous();
}

void HostCopy::write_back() const {
  const Device device = array_.device();
  const bool has_gaps = borrowed_.defined() && borrowed_.numel() > array_.numel();
  if (has_gaps && device.kind() != Device::Kind::cpu) {
    // The gaps belong to other views, which may have been written to since the copy was made.
    array_.copy_(packed_);
    synchronize(device);
    return;
  }
  if (!packed_.shares_memory_with(view_)) view_.copy_(packed_);
  if (borrowed_.defined()) backend_of(device).give_back(borrowed_, extent_of(array_));
}

}  // namespace lockstep::detail
