#include <nlohmann/json.hpp>
#include <zlib.h>

#include <algorithm>
#include <vector>

#include <lockstep/array/files/safetensors.h>
#include <lockstep/base/file.h>
#include <lockstep/base/json.h>
#include <lockstep/train/state/format.h>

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

uLong continue_crc(uLong crc, std::string_view bytes) {
  return crc32_z(crc, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
}

/// What the manifest says of a file.
Json measure_file(const fs::path& path) {
  return naming_file(path, [&] {
    constexpr std::uint64_t chunk = 1 << 18;
    InputFile file(path);
    const std::uint64_t bytes = file.remaining();
    uLong crc = 0;
    while (file.remaining() > 0) {
      crc = continue_crc(crc, file.read_text(std::min(chunk, file.remaining()), "the data"));
    }
    return Json{{"bytes", bytes}, {"crc32", fmt::format("{:08x}", crc)}};
  });
}

/// A manifest's first line holds the checksum of the bytes after it.
std::string first_line_for(std::string_view rest) {
  return fmt::format("{{\"crc32\": \"{:08x}\",\n", continue_crc(0, rest));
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
  // Before the checksum, which a later format may compute in another way.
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

Snapshot verified_description(const fs::path& folder) {
  const Manifest manifest = read_manifest(folder / manifest_file);
  for (const auto& [name, expected] : manifest.files) {
    if (const Json found = measure_file(folder / name); found != expected) {
      fail("{}: it has {}, but the manifest says {}", (folder / name).string(), found.dump(),
           expected.dump());
    }
  }
  return manifest.description;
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

void write_state(const fs::path& folder, const Snapshot& snapshot) {
  Json files;
  const auto write = [&](const std::string& name, const NamedArrays& arrays) {
    save_safetensors(folder / name, arrays);
    files[name] = measure_file(folder / name);
  };
  for (const std::string& part : snapshot.parts) {
    write(file_of_part(part), arrays_under(part, snapshot.arrays));
  }
  if (snapshot.ranks > 1) write(differences_file, snapshot.differences);
  save_text(folder / manifest_file, to_text(snapshot, files));
}

void verify_state(const fs::path& folder) { verified_description(folder); }

Snapshot read_state(const fs::path& folder) {
  Snapshot snapshot = verified_description(folder);
  for (const std::string& part : snapshot.parts) {
    put_under(part, load_safetensors(folder / file_of_part(part)), snapshot.arrays);
  }
  if (snapshot.ranks > 1) snapshot.differences = load_safetensors(folder / differences_file);
  return snapshot;
}

}  // namespace lockstep::detail
