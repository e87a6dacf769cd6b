#include <nlohmann/json.hpp>

#include <algorithm>
#include <cstring>
#include <functional>
#include <string_view>
#include <vector>

#include <lockstep/array/core/format.h>
#include <lockstep/array/files/safetensors.h>
#include <lockstep/base/file.h>
#include <lockstep/base/hash.h>
#include <lockstep/base/json.h>
#include <lockstep/train/core/collectives.h>
#include <lockstep/train/state/snapshot.h>

namespace lockstep::detail {

// ---- on the disk --------------------------------------------------------------------------------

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

/// What the manifest says of a file.
Json measure_file(const fs::path& path) {
  return naming_file(path, [&] {
    constexpr std::uint64_t chunk = 1 << 18;
    InputFile file(path);
    const std::uint64_t bytes = file.remaining();
    std::uint32_t crc = 0;
    while (file.remaining() > 0) {
      crc = crc32_of(file.read_text(std::min(chunk, file.remaining()), "the data"), crc);
    }
    return Json{{"bytes", bytes}, {"crc32", fmt::format("{:08x}", crc)}};
  });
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

// ---- between the ranks --------------------------------------------------------------------------

namespace {

struct PackedHeader {
  std::size_t name_length = 0;
  Shape shape;
  Dtype dtype = Dtype::uint8;
};

Array as_array(std::string& bytes) {
  return Array::wrap(bytes.data(), {std::ssize(bytes)}, Dtype::uint8);
}

NamedArrays unpack_received(const Array& bytes) {
  return bytes.numel() > 0 ? unpack_arrays({bytes.data<char>(), bytes.nbytes()}) : NamedArrays();
}

NamedArrays broadcast_arrays(const Group& group, const NamedArrays& arrays, int root) {
  std::string bytes = group.rank() == root ? pack_arrays(arrays) : "";
  bytes.resize(broadcast_number(group, std::ssize(bytes), root));
  group.broadcast(as_array(bytes), root);
  return group.rank() == root ? arrays : unpack_arrays(bytes);
}

}  // namespace

std::string pack_arrays(const NamedArrays& arrays) {
  std::string bytes;
  for (const auto& [name, array] : arrays) {
    const Array plain = array.to(Device()).contiguous();
    const PackedHeader header{name.size(), plain.shape(), plain.dtype()};
    bytes.append(reinterpret_cast<const char*>(&header), sizeof header).append(name);
    if (plain.numel() > 0) bytes.append(plain.data<char>(), plain.nbytes());
  }
  return bytes;
}

NamedArrays unpack_arrays(std::string_view bytes) {
  const auto take = [&](void* destination, std::size_t count) {
    if (count > 0) std::memcpy(destination, bytes.data(), count);
    bytes.remove_prefix(count);
  };
  NamedArrays arrays;
  while (!bytes.empty()) {
    PackedHeader header;
    take(&header, sizeof header);
    std::string name(header.name_length, '\0');
    take(name.data(), name.size());
    const Array array = Array::empty(header.shape, header.dtype);
    take(array.data(), array.nbytes());
    arrays.emplace(std::move(name), array);
  }
  return arrays;
}

std::int64_t hash_of_array(const Array& array) {
  const Array plain = array.to(Device()).contiguous();
  std::uint64_t hash = std::hash<std::string_view>()({plain.data<char>(), plain.nbytes()});
  for (const std::int64_t size : plain.shape()) hash = digest_with(hash, size);
  return static_cast<std::int64_t>(digest_with(hash, static_cast<std::uint64_t>(plain.dtype())));
}

std::string own_array_name(int rank, const std::string& name) {
  return fmt::format("{}/own/{}", rank, name);
}

NamedArrays gather_differences(const Group& group, const NamedArrays& own) {
  if (group.size() == 1) return {};
  NamedArrays hashes;
  for (const auto& [name, array] : own) {
    hashes[name] = Array::from_vector<std::int64_t>({hash_of_array(array)}, {});
  }
  const NamedArrays root_hashes = broadcast_arrays(group, hashes, 0);

  NamedArrays differences;
  for (const auto& [name, hash] : hashes) {
    const auto at_root = root_hashes.find(name);
    if (at_root == root_hashes.end() ||
        at_root->second.item<std::int64_t>() != hash.item<std::int64_t>()) {
      differences[own_array_name(group.rank(), name)] = own.at(name);
    }
  }
  for (const auto& [name, hash] : root_hashes) {
    if (own.contains(name)) continue;
    differences[fmt::format("{}/absent/{}", group.rank(), name)] = Array::empty({0}, Dtype::uint8);
  }

  std::string packed = pack_arrays(differences);
  const Array all = group.gather(as_array(packed), 0);
  return group.rank() == 0 ? unpack_received(all) : NamedArrays();
}

NamedArrays hand_out(const Group& group, const NamedArrays& arrays, const NamedArrays& differences,
                     int root) {
  if (group.size() == 1) return arrays;
  NamedArrays own = broadcast_arrays(group, arrays, root);

  std::string packed;
  Group::Sizes sizes;
  for (int rank = 0; rank < group.size(); ++rank) {
    const std::string of_rank = pack_arrays(arrays_under(std::to_string(rank), differences));
    packed += of_rank;
    sizes.push_back(std::ssize(of_rank));
  }
  const NamedArrays changes = unpack_received(group.scatter(as_array(packed), root, 0, sizes));
  for (const auto& [name, array] : arrays_under("own", changes)) own[name] = array;
  for (const auto& [name, marker] : arrays_under("absent", changes)) own.erase(name);
  return own;
}

}  // namespace lockstep::detail
