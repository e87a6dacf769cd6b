#include <array>
#include <cstdio>
#include <exception>

#include <lockstep/interop/c/calls.h>

namespace lockstep::detail {
namespace {

/// Of a fixed size, so that running out of memory can be told too.
thread_local std::array<char, 4096> last_error{};

}  // namespace

lockstep_status status_of_failure(const char* function) noexcept {
  const auto keep = [&](const char* text, lockstep_status status) {
    std::snprintf(last_error.data(), last_error.size(), "%s: %s", function, text);
    return status;
  };
  try {
    throw;
  } catch (const GroupError& error) {
    return keep(error.what(), LOCKSTEP_GROUP_ERROR);
  } catch (const std::exception& error) {
    return keep(error.what(), LOCKSTEP_ERROR);
  } catch (...) {
    return keep("an unknown exception", LOCKSTEP_ERROR);
  }
}

Array array_from_c(const lockstep_array& array) {
  using enum Dtype;
  constexpr std::array dtypes{float32, float64, int32, int64, uint8, float16, bfloat16};
  if (array.dtype < LOCKSTEP_FLOAT32 || array.dtype > LOCKSTEP_BFLOAT16) {
    fail("{} is not a dtype", array.dtype);
  }
  return Array::wrap(array.data, {array.count}, dtypes[array.dtype - LOCKSTEP_FLOAT32]);
}

}  // namespace lockstep::detail

const char* lockstep_last_error() { return lockstep::detail::last_error.data(); }
