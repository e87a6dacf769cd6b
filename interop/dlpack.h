// Arrays to and from other libraries, with no copy. Bring the <dlpack/dlpack.h> that they use.
#pragma once

#include <lockstep/array/array.h>

struct DLManagedTensor;

namespace lockstep {

/// The tensor's own memory. Its deleter is called when the last view has gone, on whichever thread
/// drops it. If this throws, the tensor stays the caller's.
Array from_dlpack(DLManagedTensor*);

/// The array's own memory, once its device has finished its work. It lives at least until the
/// receiver calls the result's deleter.
[[nodiscard]] DLManagedTensor* to_dlpack(const Array&);

}  // namespace lockstep
