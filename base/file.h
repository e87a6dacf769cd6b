// What every reader and writer of files stands on. Errors here give only the cause: the public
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

/// A regular file that is not empty, read from front to back.
class InputFile {
 public:
  explicit InputFile(const std::filesystem::path&);

  std::uint64_t remaining() const { return remaining_; }
  /// Refuses a file that ends before `count` more bytes. Call it before allocating for them.
  void require(std::uint64_t count, std::string_view what) const;
  void read(void* destination, std::size_t count, std::string_view what);
  std::string read_text(std::size_t count, std::string_view what);
  Descriptor& descriptor() { return descriptor_; }

 private:
  Descriptor descriptor_;
  std::uint64_t remaining_ = 0;
};

[[noreturn]] void fail_cut_off(std::string_view what, std::uint64_t needed, std::uint64_t present);

/// Refuses a file whose first bytes show what was passed by mistake, such as a web page.
void refuse_known_impostors(std::string_view start, std::string_view wanted);

}  // namespace lockstep::detail
