#include <lockstep/array/backend/backend.h>
#include <lockstep/array/core/dispatch.h>
#include <lockstep/array/core/format.h>
#include <lockstep/array/core/side_effect_log.h>

namespace lockstep::detail {

void note_read(const Array& array) {
  make_resident(array);
  SideEffectLog* log = SideEffectLog::current();
  if (log != nullptr && array.defined()) log->before_read(array);
}

void CommonDevice::include(const Array& array) {
  if (!array.defined()) return;
  const Device device = array.device();
  if (device_ && *device_ != device) {
    fail("{}: one operand is on {} and another on {}", op_, *device_, device);
  }
  device_ = device;
}

Dtype kernel_dtype(OpFamily family, const Array& values) {
  const Dtype wide = compute_dtype(values.dtype());
  if (wide == values.dtype()) return wide;
  const bool is_taken = backend_of(values.device()).op_kernels().takes_16_bit.contains(family);
  return is_taken ? values.dtype() : wide;
}

Array Transfer::receive() const {
  if (arrival) backend_of(copy.device()).wait_for(arrival);
  return copy;
}

Transfer send(const Array& source, Device destination) {
  note_read(source);
  const Array packed = source.contiguous();
  Transfer transfer{Array::empty(packed.shape(), packed.dtype(), destination), {}};
  if (packed.numel() == 0) return transfer;

  const Device origin = packed.device();
  destination = transfer.copy.device();
  Backend& from = backend_of(origin);
  if (origin != Device() && destination != Device() && origin.kind() == destination.kind()) {
    transfer.arrival = from.send(packed, transfer.copy);
  } else {
    backend_of(destination).upload(from.borrow(packed, from.record()), transfer.copy);
  }
  return transfer;
}

}  // namespace lockstep::detail
