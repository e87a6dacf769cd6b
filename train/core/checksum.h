#pragma once

#include <cstdint>

#include <lockstep/autograd/tensor.h>
#include <lockstep/base/file.h>

namespace lockstep::detail {

/// The CRC-32 of the tensors' bytes.
inline std::uint32_t checksum(const Tensors& tensors) {
  std::uint32_t crc = 0;
  for (const Array array : tensors) {
    const Array packed = array.to(Device()).contiguous();
    crc = crc32_of({packed.data<char>(), packed.nbytes()}, crc);
  }
  return crc;
}

}  // namespace lockstep::detail
