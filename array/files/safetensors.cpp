// safetensors: the header's length as a little-endian 64-bit number, the header, then the data.
// The header is JSON, with offsets counted from the start of the data:
//
//   {"__metadata__":{"key":"value"},"bias":{"dtype":"F32","shape":[3],"data_offsets":[0,12]}}
#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <bit>
#include <set>
#include <utility>

#include <lockstep/array/core/residency.h>
#include <lockstep/array/files/formats.h>
#include <lockstep/array/files/safetensors.h>
#include <lockstep/base/json.h>

namespace lockstep::detail {
namespace {

using Json = nlohmann::json;
using Entry = SafetensorsHeader::Entry;

constexpr std::string_view metadata_key = "__metadata__";

/// Our dtypes in the order in which their data is written, then the types that are widened.
constexpr std::array<std::pair<std::string_view, StoredType>, 12> types{{
    {"I64", {Dtype::int64}},
    {"F64", {Dtype::float64}},
    {"F32", {Dtype::float32}},
    {"I32", {Dtype::int32}},
    {"BF16", {Dtype::bfloat16}},
    {"F16", {Dtype::float16}},
    {"U8", {Dtype::uint8}},
    {"BOOL", {Dtype::boolean}},
    {"I8", stored_int8},
    {"I16", stored_int16},
    {"U16", stored_uint16},
    {"U32", stored_uint32},
}};

auto row_of(Dtype dtype) {
  return std::ranges::find(types, dtype, [](const auto& row) { return row.second.dtype; });
}

/// A SAX handler for the header. A tree of the JSON would hide repeated names, and could
/// take many times the memory of the text.
class HeaderReader final : public Json::json_sax_t {
 public:
  SafetensorsHeader take() { return std::move(header_); }

  bool start_object(std::size_t) override {
    if (depth_ > in_names) other_value();
    require_json_depth(depth_++);
    return true;
  }
  bool end_object() override {
    if (--depth_ == in_names && !in_metadata()) finish_entry();
    return true;
  }

  bool start_array(std::size_t) override {
    if (!at(in_fields, "shape") && !at(in_fields, "data_offsets")) other_value();
    require_json_depth(depth_++);
    return true;
  }
  bool end_array() override {
    --depth_;
    return true;
  }

  bool key(std::string& text) override {
    if (depth_ == in_names) {
      if (!names_.insert(text).second) fail("the header names '{}' twice", printable(text));
      entry_ = {.name = text};
      fields_.clear();
      offsets_.clear();
    } else if (depth_ == in_fields) {
      if (!fields_.insert(text).second) refuse(fmt::format("has '{}' twice", printable(text)));
      field_ = text;
    }
    return true;
  }

  bool string(std::string& text) override {
    if (depth_ == in_fields && in_metadata()) {
      header_.metadata[field_] = text;
    } else if (at(in_fields, "dtype")) {
      const auto* const row = std::ranges::find(types, text, &decltype(types)::value_type::first);
      if (row == types.end()) refuse(fmt::format("has the unsupported dtype {}", printable(text)));
      entry_.type = row->second;
    } else {
      other_value();
    }
    return true;
  }

  bool number_unsigned(std::uint64_t number) override {
    if (at(in_list, "shape")) {
      append_size(entry_.shape, number);
    } else if (at(in_list, "data_offsets") && offsets_.size() < 2) {
      offsets_.push_back(number);
    } else {
      other_value();
    }
    return true;
  }

  bool null() override { return (depth_ == in_names && in_metadata()) || other_value(); }
  bool boolean(bool) override { return other_value(); }
  bool number_integer(std::int64_t) override { return other_value(); }
  bool number_float(double, const std::string&) override { return other_value(); }
  bool binary(Json::binary_t&) override { return other_value(); }

  bool parse_error(std::size_t position, const std::string&, const Json::exception&) override {
    fail("the header is not valid JSON, at its byte {}", position);
  }

 private:
  static constexpr int in_names = 1;
  static constexpr int in_fields = 2;
  static constexpr int in_list = 3;
  static constexpr std::array required_fields{"dtype", "shape", "data_offsets"};

  bool in_metadata() const { return entry_.name == metadata_key; }
  bool at(int depth, std::string_view field) const {
    return depth_ == depth && field_ == field && !in_metadata();
  }

  /// An unexpected value is an error, except in an unknown field, as in the reference reader.
  bool other_value() const {
    if (depth_ < in_names) fail("the header is not a JSON object");
    if (depth_ == in_names) refuse("is not a JSON object");
    if (in_metadata()) refuse(fmt::format("has a '{}' that is not a string", printable(field_)));
    if (std::ranges::count(required_fields, field_) > 0) {
      refuse(fmt::format("has an invalid '{}'", field_));
    }
    return true;
  }

  void finish_entry() {
    for (const char* field : required_fields) {
      if (!fields_.contains(field)) refuse(fmt::format("has no '{}'", field));
    }
    if (offsets_.size() != 2 || offsets_[0] > offsets_[1]) refuse("has an invalid 'data_offsets'");
    entry_.begin = offsets_[0];
    entry_.end = offsets_[1];
    const std::uint64_t needed = stored_bytes(entry_.shape, entry_.type);
    if (entry_.end - entry_.begin != needed) {
      refuse(fmt::format("has the shape {}, which takes {} bytes, but its offsets span {}",
                         entry_.shape, needed, entry_.end - entry_.begin));
    }
    header_.entries.push_back(entry_);
  }

  [[noreturn]] void refuse(std::string_view problem) const {
    fail("'{}' {}", printable(entry_.name), problem);
  }

  SafetensorsHeader header_;
  std::set<std::string> names_;
  int depth_ = 0;

  // The entry that is being read.
  Entry entry_;
  std::set<std::string> fields_;
  std::string field_;
  std::vector<std::uint64_t> offsets_;
};

std::string json_string(const std::string& text) {
  try {
    return Json(text).dump();
  } catch (const Json::type_error&) {
    fail("'{}' is not valid UTF-8", printable(text));
  }
}

SafetensorsHeader parse_safetensors_header(std::string_view json) {
  HeaderReader reader;
  Json::sax_parse(json, &reader);
  SafetensorsHeader header = reader.take();

  std::ranges::sort(header.entries, {},
                    [](const Entry& entry) { return std::pair(entry.begin, entry.end); });
  std::uint64_t expected = 0;
  for (const Entry& entry : header.entries) {
    if (entry.begin != expected) {
      fail("the data of '{}' starts at {}, not at {}, which leaves {}", printable(entry.name),
           entry.begin, expected, entry.begin > expected ? "a hole" : "an overlap");
    }
    expected = entry.end;
  }
  return header;
}

std::string to_json(const SafetensorsHeader& header) {
  const auto add = [](std::string& members, const std::string& key, const std::string& value) {
    members += fmt::format("{}{}:{}", members.empty() ? "" : ",", json_string(key), value);
  };
  std::string metadata;
  for (const auto& [key, value] : header.metadata) add(metadata, key, json_string(value));

  std::string members;
  if (!metadata.empty()) add(members, std::string(metadata_key), "{" + metadata + "}");
  for (const auto& [name, type, shape, begin, end] : header.entries) {
    add(members, name,
        fmt::format(R"({{"dtype":"{}","shape":{},"data_offsets":[{},{}]}})",
                    row_of(type.dtype)->first, Json(shape).dump(), begin, end));
  }
  return "{" + members + "}";
}

using LengthBytes = std::array<char, sizeof(std::uint64_t)>;
constexpr std::uint64_t longest_header = 100'000'000;

}  // namespace

SafetensorsHeader lay_out_safetensors(const std::map<std::string, Array>& arrays,
                                      const std::map<std::string, std::string>& metadata) {
  SafetensorsHeader header{.metadata = metadata};
  for (const auto& [name, array] : arrays) {
    if (name == metadata_key) fail("the format reserves the name '{}'", name);
    if (!array.defined()) fail("'{}' is undefined", printable(name));
    header.entries.push_back({.name = name, .type = {array.dtype()}, .shape = array.shape()});
  }
  std::ranges::sort(header.entries, {}, [](const Entry& entry) {
    return std::pair(row_of(entry.type.dtype), std::string_view(entry.name));
  });
  std::uint64_t offset = 0;
  for (Entry& entry : header.entries) {
    entry.begin = offset;
    offset += stored_bytes(entry.shape, entry.type);
    entry.end = offset;
  }
  return header;
}

std::string encode_safetensors_header(const SafetensorsHeader& header) {
  std::string json = to_json(header);
  json.resize((json.size() + 7) / 8 * 8, ' ');
  if (json.size() > longest_header) {
    fail("the header would take {} bytes, and the limit is {}", json.size(), longest_header);
  }
  const auto length = std::bit_cast<LengthBytes>(std::uint64_t{json.size()});
  return std::string(length.data(), length.size()) + json;
}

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

namespace {

std::map<std::string, Array> load_one_file(const std::filesystem::path& path) {
  return detail::naming_file(path, [&] {
    detail::InputFile file(path);
    std::map<std::string, Array> arrays;
    for (const auto& entry : detail::read_safetensors_header(file).entries) {
      arrays[entry.name] = detail::read_elements(file, entry.shape, entry.type);
    }
    return arrays;
  });
}

std::map<std::string, Array> open_one_file(const std::filesystem::path& path) {
  return detail::naming_file(path, [&] {
    const auto file = std::make_shared<detail::InputFile>(path);
    const std::uint64_t size = file->remaining();
    const detail::SafetensorsHeader header = detail::read_safetensors_header(*file);
    std::map<std::string, Array> arrays;
    for (const auto& entry : header.entries) {
      const std::uint64_t begin = size - header.data_bytes() + entry.begin;
      const auto read = [path, file, begin, type = entry.type](detail::ElementRun run) {
        const auto each = static_cast<std::int64_t>(type.size);
        const Array bytes = Array::empty({run.count * each}, Dtype::uint8);
        detail::naming_file(path, [&] {
          file->read_at(begin + run.first * each, bytes.data(), bytes.nbytes(), "the data");
        });
        return detail::decode(bytes, {run.count}, type);
      };
      arrays[entry.name] = detail::read_on_demand(entry.shape, entry.type.dtype, read);
    }
    return arrays;
  });
}

/// For each file that an index names, the arrays that it must hold.
std::map<std::string, std::set<std::string>> read_index(const std::filesystem::path& path) try {
  const nlohmann::json index =
      detail::parse_shallow_json(detail::file_contents(path, detail::longest_header));
  std::map<std::string, std::set<std::string>> files;
  for (const auto& [name, file] :
       index.at("weight_map").get<std::map<std::string, std::string>>()) {
    if (file.find('/') != std::string::npos)
      detail::fail("'{}' is not in the folder of the index", detail::printable(file));
    files[file].insert(name);
  }
  return files;
} catch (const nlohmann::json::exception&) {
  detail::fail(
      "this is not an index of safetensors files, which is JSON with a 'weight_map' from names to "
      "files");
}

std::map<std::string, Array> arrays_of_files(const std::filesystem::path& path,
                                             decltype(&load_one_file) arrays_of_file) {
  if (!path.string().ends_with(".index.json")) return arrays_of_file(path);
  std::map<std::string, Array> arrays;
  for (const auto& [file, names] : detail::naming_file(path, [&] { return read_index(path); })) {
    std::map<std::string, Array> held = arrays_of_file(path.parent_path() / file);
    for (const std::string& name : names) {
      if (!held.contains(name))
        detail::fail("{}: it places '{}' in {}, which lacks it", path.string(),
                     detail::printable(name), file);
      arrays.insert(held.extract(name));
    }
  }
  return arrays;
}

}  // namespace

std::map<std::string, Array> load_safetensors(const std::filesystem::path& path) {
  return arrays_of_files(path, load_one_file);
}

std::map<std::string, Array> open_safetensors(const std::filesystem::path& path) {
  return arrays_of_files(path, open_one_file);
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
    file.write(detail::encode_safetensors_header(header));
    for (const auto& entry : header.entries) detail::write_elements(file, arrays.at(entry.name));
    file.commit();
  });
}

}  // namespace lockstep
