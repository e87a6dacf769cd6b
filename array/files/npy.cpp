// npy: a magic string, two bytes of version, the header's length, the header, then the elements.
#include <algorithm>
#include <array>

#include <lockstep/array/files/npy.h>
#include <lockstep/array/files/npy_header.h>

namespace lockstep::detail {

NpyHeader read_npy_header(InputFile& file) {
  const std::string start = file.read_text(npy_magic.size(), "the magic string");
  if (start != npy_magic) {
    refuse_known_impostors(start, "an npy file");
    fail("this is not an npy file: it starts with '{}'", printable(start));
  }
  std::array<std::uint8_t, 2> version{};
  file.read(version.data(), version.size(), "the version");
  const auto [major, minor] = version;
  if (major < 1 || major > 3 || minor != 0) fail("npy version {}.{} is unknown", major, minor);

  constexpr std::uint32_t longest_header = 1 << 20;
  std::uint32_t length = 0;
  file.read(&length, major == 1 ? 2 : 4, "the header's length");
  if (length > longest_header) fail("the header is damaged: it claims {} bytes", length);
  return parse_npy_header(file.read_text(length, "the header"));
}

namespace {

Array read_npy(InputFile file) {
  auto [type, fortran_order, shape] = read_npy_header(file);
  if (!fortran_order) return read_elements(file, shape, type);

  std::ranges::reverse(shape);
  return reverse_dimensions(read_elements(file, shape, type));
}

void write_npy(const std::filesystem::path& path, const Array& array) {
  if (!array.defined()) fail("the array is undefined");
  constexpr std::size_t alignment = 64;
  constexpr std::string_view version{"\x01\x00", 2};
  constexpr std::size_t before_header = npy_magic.size() + version.size() + 2;

  std::string header = format_npy_header(array.shape(), array.dtype());
  header.append(alignment - (before_header + header.size() + 1) % alignment, ' ') += '\n';
  const std::array length{static_cast<char>(header.size()), static_cast<char>(header.size() >> 8)};

  AtomicFile file(path);
  file.write(fmt::format("{}{}{}{}{}", npy_magic, version, length[0], length[1], header));
  write_elements(file, array);
  file.commit();
}

}  // namespace
}  // namespace lockstep::detail

namespace lockstep {

Array load_npy(const std::filesystem::path& path) {
  return detail::naming_file(path, [&] { return detail::read_npy(detail::InputFile(path)); });
}

void save_npy(const std::filesystem::path& path, const Array& array) {
  detail::naming_file(path, [&] { detail::write_npy(path, array); });
}

}  // namespace lockstep
