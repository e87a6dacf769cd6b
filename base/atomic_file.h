#pragma once

#include <filesystem>
#include <string_view>

#include <lockstep/base/file.h>

namespace lockstep::detail {

/// A file that appears whole, at commit(), or not at all. Until then the bytes go to a temporary
/// file beside it, so a failure or a kill leaves what the path held before. Links are followed. A
/// device or a pipe cannot be replaced and is written directly. So is a file that takes this
/// process's output, or that is named by its descriptor, as in /dev/fd/3.
class AtomicFile {
 public:
  explicit AtomicFile(const std::filesystem::path&);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  void write(std::string_view bytes);
  /// When it returns, the bytes and the name are on the disk.
  void commit();

 private:
  std::filesystem::path target_;
  std::filesystem::path temporary_;  ///< Empty where there is none to remove.
  Descriptor descriptor_;
};

/// Saves through an AtomicFile, and names the file in an error.
void save_text(const std::filesystem::path&, std::string_view text);

/// Throws, by name, what a save to this path would throw on opening it. Leaves nothing behind.
void require_writable(const std::filesystem::path&);

/// The absolute name, free of links, of the file that a save to this path would write.
std::filesystem::path destination_of(const std::filesystem::path&);

/// Whether a save would replace any bytes, rather than make a file, fill an empty one or add to
/// one.
bool would_replace_contents(const std::filesystem::path&);

}  // namespace lockstep::detail
