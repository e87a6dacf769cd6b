// A state on the disk: its files, and the manifest that has their checksums.
#include <nlohmann/json.hpp>

#include <algorithm>
#include <string_view>

#include <lockstep/array/core/format.h>
#include <lockstep/array/files/safetensors.h>
#include <lockstep/base/file.h>
#include <lockstep/base/json.h>
#include <lockstep/train/state/snapshot.h>

namespace lockstep::detail {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

constexpr int state_format = 1;
constexpr const char* manifest_file = "manifest.json";
constexpr const char* differences_file = "other.ranks.safetensors";

void require_manifest_size(std::uint64_t bytes) {
  constexpr std::uint64_t longest = 16 << 20;
  if (bytes > longest) fail("the manifest takes {} bytes, and the limit is {}", bytes, longest);
}

std::string file_of_part(const std::string& part) { return part + ".safetensors"; }

FileChecksum measure_file(const fs::path& path) {
  return naming_file(path, [&] {
    constexpr std::uint64_t chunk = 1 << 18;
    InputFile file(path);
    FileChecksum sum{file.remaining()};
    while (file.remaining() > 0) {
      sum.crc = crc32_of(file.read_text(std::min(chunk, file.remaining()), "the data"), sum.crc);
    }
    return sum;
  });
}

/// What the manifest says of a file.
Json entry_for(const FileChecksum& sum) {
  return {{"bytes", sum.bytes}, {"crc32", fmt::format("{:08x}", sum.crc)}};
}

/// A manifest's first line holds the checksum of the bytes after it.
std::string first_line_for(std::string_view rest) {
  return fmt::format("{{\"crc32\": \"{:08x}\",\n", crc32_of(rest));
}

struct Manifest {
  Snapshot description;  ///< Without the arrays.
  std::map<std::string, Json> files;
};

std::string to_text(const Snapshot& snapshot, const Json& files) {
  const Json json{{"format", state_format},  {"step", snapshot.step},
                  {"ranks", snapshot.ranks}, {"settings", snapshot.settings},
                  {"parts", snapshot.parts}, {"files", files}};
  const std::string rest = json.dump(1).substr(std::string_view("{\n").size()) + '\n';
  std::string text = first_line_for(rest) + rest;
  require_manifest_size(text.size());
  return text;
}

Manifest read_manifest(const fs::path& path) try {
  const std::string text = naming_file(path, [&] {
    InputFile file(path);
    require_manifest_size(file.remaining());
    return file.read_text(file.remaining(), "the manifest");
  });
  const Json json = naming_file(path, [&] { return parse_shallow_json(text); });
  // The format is checked before the checksum, which a later format may compute in another way.
  if (const auto format = json.at("format").get<std::int64_t>(); format > state_format) {
    fail<NewerStateFormat>("{}: the state has format {}, but this release reads up to format {}",
                           path.string(), format, state_format);
  }
  if (!text.starts_with(first_line_for(std::string_view(text).substr(text.find('\n') + 1)))) {
    fail("{}: its checksum is wrong", path.string());
  }

  Manifest manifest;
  json.at("step").get_to(manifest.description.step);
  json.at("ranks").get_to(manifest.description.ranks);
  json.at("settings").get_to(manifest.description.settings);
  json.at("parts").get_to(manifest.description.parts);
  for (const std::string& part : manifest.description.parts) {
    if (!is_part_name(part)) fail("{}: '{}' cannot name a part", path.string(), printable(part));
    manifest.files[file_of_part(part)] = json.at("files").at(file_of_part(part));
  }
  if (manifest.description.ranks > 1) {
    manifest.files[differences_file] = json.at("files").at(differences_file);
  }
  return manifest;
} catch (const Json::exception& error) {
  fail("{}: this is not a whole manifest: {}", path.string(), printable(error.what()));
}

}  // namespace

bool is_part_name(std::string_view name) {
  constexpr std::string_view allowed =
      "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_";
  return !name.empty() && name.size() <= 100 &&
         name.find_first_not_of(allowed) == std::string_view::npos;
}

bool is_state_folder(const fs::path& folder) {
  // Every state has this part, while other programs also write files named manifest.json.
  std::error_code ignored;
  return fs::exists(folder / file_of_part("default_generator"), ignored);
}

std::map<std::string, NamedArrays> files_of(const Snapshot& snapshot) {
  std::map<std::string, NamedArrays> files;
  for (const std::string& part : snapshot.parts) {
    files[file_of_part(part)] = arrays_under(part, snapshot.arrays);
  }
  if (snapshot.ranks > 1) files[differences_file] = snapshot.differences;
  return files;
}

void write_manifest(const fs::path& folder, const Snapshot& snapshot, const FileChecksums& sums) {
  Json files;
  for (const auto& [name, sum] : sums) files[name] = entry_for(sum);
  save_text(folder / manifest_file, to_text(snapshot, files));
}

void write_state(const fs::path& folder, const Snapshot& snapshot) {
  FileChecksums sums;
  for (const auto& [name, arrays] : files_of(snapshot)) {
    save_safetensors(folder / name, arrays);
    sums[name] = measure_file(folder / name);
  }
  write_manifest(folder, snapshot, sums);
}

void verify_state(const fs::path& folder) {
  for (const auto& [name, expected] : read_manifest(folder / manifest_file).files) {
    if (const Json found = entry_for(measure_file(folder / name)); found != expected) {
      fail("{}: it has {}, but the manifest says {}", (folder / name).string(), found.dump(),
           expected.dump());
    }
  }
}

Snapshot open_state(const fs::path& folder) {
  Snapshot snapshot = read_manifest(folder / manifest_file).description;
  for (const std::string& part : snapshot.parts) {
    put_under(part, open_safetensors(folder / file_of_part(part)), snapshot.arrays);
  }
  if (snapshot.ranks > 1) snapshot.differences = open_safetensors(folder / differences_file);
  return snapshot;
}

Snapshot read_state(const fs::path& folder) {
  verify_state(folder);
  return open_state(folder);
}

}  // namespace lockstep::detail
