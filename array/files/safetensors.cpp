// safetensors: the header's length as a little-endian 64-bit number, the header, then the data.
#include <array>
#include <bit>

#include <lockstep/array/files/safetensors.h>
#include <lockstep/array/files/safetensors_header.h>

namespace lockstep::detail {
namespace {

using LengthBytes = std::array<char, sizeof(std::uint64_t)>;
constexpr std::uint64_t longest_header = 100'000'000;

void write_header(AtomicFile& file, const SafetensorsHeader& header) {
  std::string json = to_json(header);
  json.resize((json.size() + 7) / 8 * 8, ' ');
  if (json.size() > longest_header) {
    fail("the header would take {} bytes, and the limit is {}", json.size(), longest_header);
  }
  const auto length = std::bit_cast<LengthBytes>(std::uint64_t{json.size()});
  file.write({length.data(), length.size()});
  file.write(json);
}

}  // namespace

SafetensorsHeader read_safetensors_header(InputFile& file) {
  LengthBytes start{};
  file.read(start.data(), start.size(), "the header's length");
  const auto length = std::bit_cast<std::uint64_t>(start);
  if (length > longest_header) {
    refuse_known_impostors({start.data(), start.size()}, "a safetensors file");
    fail("this is not a safetensors file: its header would take {} bytes, and the limit is {}",
         length, longest_header);
  }
  SafetensorsHeader header = parse_safetensors_header(file.read_text(length, "the header"));
  file.require(header.data_bytes(), "the data");
  if (file.remaining() > header.data_bytes()) {
    fail("there are {} more bytes after the last array", file.remaining() - header.data_bytes());
  }
  return header;
}

}  // namespace lockstep::detail

namespace lockstep {

std::map<std::string, Array> load_safetensors(const std::filesystem::path& path) {
  return detail::naming_file(path, [&] {
    detail::InputFile file(path);
    std::map<std::string, Array> arrays;
    for (const auto& entry : detail::read_safetensors_header(file).entries) {
      arrays[entry.name] = detail::read_elements(file, entry.shape, entry.type);
    }
    return arrays;
  });
}

std::map<std::string, std::string> load_safetensors_metadata(const std::filesystem::path& path) {
  return detail::naming_file(path, [&] {
    detail::InputFile file(path);
    return detail::read_safetensors_header(file).metadata;
  });
}

void save_safetensors(const std::filesystem::path& path, const std::map<std::string, Array>& arrays,
                      const std::map<std::string, std::string>& metadata) {
  detail::naming_file(path, [&] {
    const detail::SafetensorsHeader header = detail::lay_out_safetensors(arrays, metadata);
    detail::AtomicFile file(path);
    detail::write_header(file, header);
    for (const auto& entry : header.entries) detail::write_elements(file, arrays.at(entry.name));
    file.commit();
  });
}

}  // namespace lockstep
