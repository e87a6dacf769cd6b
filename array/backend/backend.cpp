#include <lockstep/array/backend/backend.h>

namespace lockstep::detail {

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
