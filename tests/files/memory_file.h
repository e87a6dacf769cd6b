#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <filesystem>
#include <string>
#include <string_view>

#include <lockstep/base/file.h>

namespace lockstep::test {

/// Bytes that a loader can open by name, and that never touch a disk.
class MemoryFile {
 public:
  explicit MemoryFile(std::string_view bytes) : descriptor_(memfd_create("test", MFD_CLOEXEC)) {
    if (write(descriptor_.number(), bytes.data(), bytes.size()) != std::ssize(bytes)) {
      detail::fail_with_errno("fill a file in memory");
    }
  }

  std::filesystem::path path() const {
    return "/proc/self/fd/" + std::to_string(descriptor_.number());
  }

 private:
  detail::Descriptor descriptor_;
};

}  // namespace lockstep::test
