// What the functions of the C interface share.
#pragma once

#include <lockstep/array/array.h>
#include <lockstep/base/fail.h>
#include <lockstep/comm/group.h>
#include <lockstep/interop/c_api.h>

struct lockstep_group {
  lockstep::Group group;
};

namespace lockstep::detail {

/// Keeps the exception that is being handled for lockstep_last_error(), under `function`'s name.
lockstep_status status_of_failure(const char* function) noexcept;

template <class Body>
lockstep_status status_of(const char* function, const Body& body) noexcept {
  try {
    body();
    return LOCKSTEP_OK;
  } catch (...) {
    return status_of_failure(function);
  }
}

template <class T>
T& pointee(const char* argument, T* pointer) {
  if (pointer == nullptr) fail("'{}' is null", argument);
  return *pointer;
}

/// With no copy.
Array array_from_c(const lockstep_array&);

}  // namespace lockstep::detail
