#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <system_error>

#include <lockstep/base/file.h>

namespace lockstep::detail {

void fail_with_errno(std::string_view verb) {
  fail("cannot {}: {}", verb, std::generic_category().message(errno));
}

void fail_cut_off(std::string_view what, std::uint64_t needed, std::uint64_t present) {
  fail("the file is cut off: {} takes {} bytes, but only {} are there", what, needed, present);
}

std::string printable(std::string_view bytes) {
  constexpr std::size_t longest = 200;
  std::string text;
  for (const unsigned char byte : bytes.substr(0, longest)) {
    const bool plain = byte >= ' ' && byte <= '~';
    text += plain ? std::string(1, static_cast<char>(byte)) : fmt::format("\\x{:02x}", byte);
  }
  return bytes.size() > longest ? text + "..." : text;
}

void refuse_known_impostors(std::string_view start, std::string_view wanted) {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 6> impostors{{
      {"PK\x03\x04", "a zip archive (as .npz and .pt files are)"},
      {"\x1f\x8b\x08", "gzipped data"},
      {"\x93NUM", "an npy file"},
      {"vers", "a Git LFS pointer"},
      {"<!", "a web page"},
      {"<htm", "a web page"},
  }};
  for (const auto& [magic, name] : impostors) {
    if (start.starts_with(magic) && name != wanted)
      fail("this looks like {}, not {}", name, wanted);
  }
}

Descriptor::~Descriptor() {
  if (is_open()) close(number_);
}

void write_all(const Descriptor& descriptor, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t put = TEMP_FAILURE_RETRY(write(descriptor.number(), bytes.data(), bytes.size()));
    if (put < 0) fail_with_errno("write");
    bytes.remove_prefix(static_cast<std::size_t>(put));
  }
}

// Without O_NONBLOCK, opening a named pipe would wait for a writer.
InputFile::InputFile(const std::filesystem::path& path)
    : descriptor_(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  struct stat status{};
  if (!descriptor_.is_open() || fstat(descriptor_.number(), &status) != 0) fail_with_errno("open");
  if (S_ISDIR(status.st_mode)) fail("this is a folder, not a file");
  if (!S_ISREG(status.st_mode)) fail("this is a pipe or a device, not a regular file");
  if (status.st_size == 0) fail("the file is empty");
  remaining_ = static_cast<std::uint64_t>(status.st_size);
}

void InputFile::require(std::uint64_t count, std::string_view what) const {
  if (count > remaining_) fail_cut_off(what, count, remaining_);
}

void InputFile::read(void* destination, std::size_t count, std::string_view what) {
  require(count, what);
  for (std::size_t done = 0; done < count;) {
    const ssize_t got = TEMP_FAILURE_RETRY(
        ::read(descriptor_.number(), static_cast<char*>(destination) + done, count - done));
    if (got < 0) fail_with_errno("read");
    if (got == 0) fail_cut_off(what, count, done);
    done += static_cast<std::size_t>(got);
  }
  remaining_ -= count;
}

std::string InputFile::read_text(std::size_t count, std::string_view what) {
  require(count, what);
  std::string text(count, '\0');
  read(text.data(), count, what);
  return text;
}

}  // namespace lockstep::detail
