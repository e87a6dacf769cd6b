#include <lockstep/array/backend/backend.h>

namespace lockstep::detail {

Array Parcel::receive() const {
  if (arrival) backend_of(copy.device()).wait_for(arrival);
  return copy;
}

Parcel send(const Array& source, Device destination) {
  note_read(source);
  const Array packed = source.contiguous();
  Parcel parcel{Array::empty(packed.shape(), packed.dtype(), destination), {}};
  if (packed.numel() == 0) return parcel;

  const Device origin = packed.device();
  destination = parcel.copy.device();
  Backend& from = backend_of(origin);
  if (origin != Device() && destination != Device() && origin.kind() == destination.kind()) {
    parcel.arrival = from.send(packed, parcel.copy);
  } else {
    backend_of(destination).upload(from.borrow(packed, from.record()), parcel.copy);
  }
  return parcel;
}

}  // namespace lockstep::detail
