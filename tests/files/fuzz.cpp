// A libFuzzer target for one loader: whatever the bytes, it returns or throws an Error.
#include <lockstep/array/files/idx.h>
#include <lockstep/array/files/npy.h>
#include <lockstep/array/files/safetensors.h>

#include "memory_file.h"

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer chose the name.
extern "C" int LLVMFuzzerTestOneInput(const char* bytes, std::size_t count) {
  const lockstep::test::MemoryFile file({bytes, count});
  try {
    lockstep::FUZZED_LOADER(file.path());
  } catch (const lockstep::Error&) {
    return 0;
  }
  return 0;
}
