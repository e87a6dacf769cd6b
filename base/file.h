// Reading files, and writing them atomically. Errors here give only the cause: the public
// function adds the name, once, with naming_file().
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <utility>

#include <lockstep/base/fail.h>

namespace lockstep::detail {

/// Runs `action`, and starts the message of any Error that it throws with the file's name.
template <class Action>
decltype(auto) naming_file(const std::filesystem::path& path, const Action& action) {
  try {
    return action();
  } catch (const Error& error) {
    fail("{}: {}", path.empty() ? "''" : path.string(), error.what());
  }
}

/// Throws "cannot VERB: " and what errno says.
[[noreturn]] void fail_with_errno(std::string_view verb);

/// A file's own bytes, made safe and short enough for a message.
std::string printable(std::string_view bytes);

/// zlib's CRC-32. To continue a checksum, pass that of the bytes before these.
std::uint32_t crc32_of(std::string_view bytes, std::uint32_t so_far = 0);
/// The CRC-32 of two runs of bytes, end to end.
std::uint32_t join_crc32(std::uint32_t first, std::uint32_t second, std::uint64_t second_bytes);

/// Owns a file descriptor.
class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(other.release()) {}
  Descriptor& operator=(Descriptor other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();

  bool is_open() const { return number_ >= 0; }
  int number() const { return number_; }
  int release() { return std::exchange(number_, -1); }

 private:
  int number_;
};

void write_all(const Descriptor&, std::string_view bytes);
void write_at(const Descriptor&, std::uint64_t offset, std::string_view bytes);
void flush_to_disk(const Descriptor&);

/// A regular file that is not empty, read from front to back.
class InputFile {
 public:
  explicit InputFile(const std::filesystem::path&);

  std::uint64_t remaining() const { return remaining_; }
  /// Refuses a file that ends before `count` more bytes. Call it before allocating for them.
  void require(std::uint64_t count, std::string_view what) const;
  void read(void* destination, std::size_t count, std::string_view what);
  std::string read_text(std::size_t count, std::string_view what);
  /// Reads from anywhere in the file, and leaves the position as it is. Any thread may call it.
  void read_at(std::uint64_t offset, void* destination, std::size_t count,
               std::string_view what) const;
  Descriptor& descriptor() { return descriptor_; }

 private:
  Descriptor descriptor_;
  std::uint64_t remaining_ = 0;
};

[[noreturn]] void fail_cut_off(std::string_view what, std::uint64_t needed, std::uint64_t present);

/// The first `most` bytes of an InputFile, or all if it has fewer.
std::string file_contents(const std::filesystem::path&, std::uint64_t most = UINT64_MAX);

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

/// Makes the names in a folder survive a power cut.
void flush_folder(const std::filesystem::path&);

/// Saves through an AtomicFile, and names the file in an error.
void save_text(const std::filesystem::path&, std::string_view text);

/// Throws, by name, what a save to this path would throw on opening it. Leaves nothing behind.
void require_writable(const std::filesystem::path&);

/// The absolute name, free of links, of the file that a save to this path would write.
std::filesystem::path destination_of(const std::filesystem::path&);

/// Whether a save would replace any bytes, rather than make a file, fill an empty one or append.
bool would_replace_contents(const std::filesystem::path&);

}  // namespace lockstep::detail
