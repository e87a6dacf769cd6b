#include <array>

#include <lockstep/array/dtype.h>

namespace lockstep {

std::string to_string(Dtype dtype) {
  constexpr std::array names{"boolean", "uint8",    "int32",   "int64",
                             "float16", "bfloat16", "float32", "float64"};
  return names.at(static_cast<std::size_t>(dtype));
}

}  // namespace lockstep
