// npy: a magic string, two bytes of version, the header's length, the header, then the elements.
// An npz file is a zip archive of these. The header is a Python literal:
//
//   {'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }
#include <algorithm>
#include <array>
#include <charconv>
#include <optional>
#include <utility>

#include <lockstep/array/core/format.h>
#include <lockstep/array/files/decoders.h>
#include <lockstep/array/files/formats.h>
#include <lockstep/array/files/npy.h>

namespace lockstep::detail {
namespace {

constexpr std::array<std::pair<std::string_view, StoredType>, 11> npy_types{{
    {"b1", {Dtype::boolean}},
    {"u1", {Dtype::uint8}},
    {"i4", {Dtype::int32}},
    {"i8", {Dtype::int64}},
    {"f2", {Dtype::float16}},
    {"f4", {Dtype::float32}},
    {"f8", {Dtype::float64}},
    {"i1", stored_int8},
    {"i2", stored_int16},
    {"u2", stored_uint16},
    {"u4", stored_uint32},
}};

std::string_view name_of_unsupported(std::string_view code) {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 9> names{{
      {"O", "pickled Python objects"},
      {"u8", "uint64"},
      {"f", "long double"},
      {"c", "complex numbers"},
      {"U", "text"},
      {"S", "text"},
      {"M", "dates"},
      {"m", "durations"},
      {"V", "raw bytes"},
  }};
  for (const auto& [prefix, name] : names) {
    if (code.starts_with(prefix)) return name;
  }
  return "unknown";
}

StoredType type_described_by(std::string_view descr) {
  const std::string_view code = descr.substr(descr.find_first_of("<>|=") == 0 ? 1 : 0);
  for (auto [name, type] : npy_types) {
    type.big_endian = descr.starts_with('>');
    if (name == code) return type;
  }
  fail("the element type '{}' ({}) is not supported", printable(descr), name_of_unsupported(code));
}

/// Reads the few kinds of Python literal that a header holds.
class Scanner {
 public:
  explicit Scanner(std::string_view text) : rest_(text) {}

  bool accept(std::string_view token) {
    skip_spaces();
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  /// Calls `item` for each of the items between the brackets. A comma may follow the last.
  template <class Item>
  void sequence(std::string_view open, std::string_view close, const Item& item) {
    if (!accept(open)) refuse(open);
    while (!accept(close)) {
      item();
      if (accept(close)) return;
      if (!accept(",")) refuse("a comma");
    }
  }

  std::string_view string() {
    const char quote = accept("'") ? '\'' : accept("\"") ? '"' : '\0';
    const std::size_t end = rest_.find(quote);
    if (quote == '\0' || end == std::string_view::npos) refuse("a quoted string");
    return std::exchange(rest_, rest_.substr(end + 1)).substr(0, end);
  }

  bool boolean() {
    if (accept("True")) return true;
    if (!accept("False")) refuse("True or False");
    return false;
  }

  std::uint64_t size() {
    skip_spaces();
    std::uint64_t value = 0;
    const auto [stop, problem] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), value);
    if (problem != std::errc()) refuse("a size");
    rest_.remove_prefix(static_cast<std::size_t>(stop - rest_.data()));
    accept("L");  // As Python 2 wrote it.
    return value;
  }

  void end() {
    skip_spaces();
    if (!rest_.empty()) refuse("its end");
  }

  [[noreturn]] void refuse(std::string_view expected) const {
    fail("the header is damaged: expected {} at '{}'", expected, printable(rest_.substr(0, 20)));
  }

 private:
  void skip_spaces() {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size()));
  }

  std::string_view rest_;
};

NpyHeader parse_npy_header(std::string_view text) {
  std::optional<StoredType> type;
  std::optional<bool> fortran_order;
  std::optional<Shape> shape;

  Scanner scanner(text);
  scanner.sequence("{", "}", [&] {
    const std::string_view key = scanner.string();
    if (!scanner.accept(":")) scanner.refuse("a colon");
    if (key == "descr" && !type) {
      if (scanner.accept("[")) fail("structured arrays are not supported: save each field alone");
      type = type_described_by(scanner.string());
    } else if (key == "fortran_order" && !fortran_order) {
      fortran_order = scanner.boolean();
    } else if (key == "shape" && !shape) {
      shape = Shape();
      scanner.sequence("(", ")", [&] { append_size(*shape, scanner.size()); });
    } else {
      fail("the header has an unknown or repeated key '{}'", printable(key));
    }
  });
  scanner.end();

  if (!type) fail("the header has no 'descr'");
  if (!fortran_order) fail("the header has no 'fortran_order'");
  if (!shape) fail("the header has no 'shape'");
  return {*type, *fortran_order, *shape};
}

/// For row-major, little-endian data, and not yet padded.
std::string format_npy_header(const Shape& shape, Dtype dtype) {
  const auto* const known =
      std::ranges::find(npy_types, dtype, [](const auto& entry) { return entry.second.dtype; });
  if (known == npy_types.end()) fail("npy has no {}: convert the array, or use safetensors", dtype);

  const std::string listed = to_string(shape);
  return fmt::format("{{'descr': '{}{}', 'fortran_order': False, 'shape': ({}{}), }}",
                     size_of(dtype) == 1 ? '|' : '<', known->first,
                     listed.substr(1, listed.size() - 2), shape.size() == 1 ? "," : "");
}

/// A member of an npz file, read as an InputFile is.
struct NpyInZip {
  void require(std::uint64_t count, std::string_view what) const {
    if (count > member.remaining()) fail_cut_off(what, count, member.remaining());
  }
  void read(void* destination, std::size_t count, std::string_view what) const {
    require(count, what);
    member.read(destination, count);
  }
  std::string read_text(std::size_t count, std::string_view what) const {
    std::string text(count, '\0');
    read(text.data(), count, what);
    return text;
  }

  ZipMember& member;
};

NpyHeader read_header_from(auto& file) {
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

Array read_npy(auto file) {
  auto [type, fortran_order, shape] = read_header_from(file);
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

NpyHeader read_npy_header(InputFile& file) { return read_header_from(file); }

std::map<std::string, Array> read_npz(const std::filesystem::path& path,
                                      const std::function<bool(const std::string&)>& is_wanted) {
  if (const std::string start = file_contents(path, 8); !start.starts_with("PK")) {
    refuse_known_impostors(start, "an npz file");
    fail("this is not an npz file: it starts with '{}'", printable(start));
  }
  std::map<std::string, Array> arrays;
  decoder<ZipDecoder>().for_each_member(path, [&](const std::string& file, ZipMember& member) {
    if (file.ends_with("/data.pkl"))
      fail("this is a file of torch.save. Save it as npz or safetensors");
    if (!file.ends_with(".npy")) return;
    const std::string name = file.substr(0, file.size() - 4);
    if (arrays.contains(name)) fail("it has two arrays named '{}'", printable(name));
    Array& array = arrays[name];
    if (!is_wanted(name)) return;
    naming_file(printable(file), [&] {
      array = read_npy(NpyInZip{member});
      // Only reading to the end verifies the checksum.
      if (member.remaining() > 0)
        fail("it is damaged: {} bytes follow the array", member.remaining());
    });
  });
  return arrays;
}

}  // namespace lockstep::detail

namespace lockstep {

Array load_npy(const std::filesystem::path& path) {
  return detail::naming_file(path, [&] { return detail::read_npy(detail::InputFile(path)); });
}

std::map<std::string, Array> load_npz(const std::filesystem::path& path) {
  return detail::naming_file(
      path, [&] { return detail::read_npz(path, [](const auto&) { return true; }); });
}

void save_npy(const std::filesystem::path& path, const Array& array) {
  detail::naming_file(path, [&] { detail::write_npy(path, array); });
}

}  // namespace lockstep
