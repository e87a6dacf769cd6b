// How the arrays of a state travel between rank 0 and the other ranks.
#include <algorithm>
#include <cstring>
#include <functional>
#include <ranges>
#include <string_view>
#include <vector>

#include <lockstep/array/core/format.h>
#include <lockstep/array/core/residency.h>
#include <lockstep/base/hash.h>
#include <lockstep/comm/core/index_range.h>
#include <lockstep/reducer/core/agreement.h>
#include <lockstep/train/core/collectives.h>
#include <lockstep/train/state/snapshot.h>

namespace lockstep::detail {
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

/// `changes` are one rank's differences, without the rank in their names.
NamedArrays changed(NamedArrays arrays, const NamedArrays& changes) {
  for (const auto& [name, array] : arrays_under("own", changes)) arrays[name] = array;
  for (const auto& [name, marker] : arrays_under("absent", changes)) arrays.erase(name);
  return arrays;
}

/// Reads from an array that only rank 0 has. It is a collective, in which each rank keeps the
/// elements that it has asked for.
struct RootsArray {
  Array operator()(ElementRun wanted) const {
    require_same_lines("resume", "reads", group, {name});
    constexpr std::int64_t piece_length = 1 << 20;
    Array result = Array::empty({wanted.count}, dtype);
    for (std::int64_t first = 0; first < length; first += piece_length) {
      const std::int64_t count = std::min(piece_length, length - first);
      const Array piece =
          values.defined() ? peek_elements(values, {first, count}) : Array::empty({count}, dtype);
      group.broadcast(piece, 0);
      const IndexRange kept =
          overlap({first, first + count}, {wanted.first, wanted.first + wanted.count});
      if (kept.length() == 0) continue;
      result.slice(0, kept.begin - wanted.first, kept.end - wanted.first)
          .copy_(piece.slice(0, kept.begin - first, kept.end - first));
    }
    return result;
  }

  Group group;
  std::string name;
  std::int64_t length;
  Dtype dtype;
  Array values;  ///< Undefined on the other ranks.
};

}  // namespace

bool has_sharded_arrays(const NamedArrays& arrays) {
  return std::ranges::any_of(arrays | std::views::values, has_sharded_storage);
}

std::string pack_arrays(const NamedArrays& arrays) {
  std::string bytes;
  for (const auto& [name, array] : arrays) {
    const Array plain = peek_whole(array).to(Device()).contiguous();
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
    if (has_sharded_storage(array)) continue;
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
  return changed(std::move(own), unpack_received(group.scatter(as_array(packed), root, 0, sizes)));
}

NamedArrays hand_out_on_demand(const Group& group, const Snapshot& snapshot,
                               const NamedArrays& sharded) {
  // No part has this name, since it has a space.
  const std::string layouts_folder = "on demand";
  const auto is_large = [&](const std::string& name, const Array& array) {
    for (int rank = 1; rank < snapshot.ranks; ++rank) {
      if (snapshot.differences.contains(own_array_name(rank, name))) return false;
    }
    return std::ranges::any_of(sharded, [&](const auto& entry) {
      return has_sharded_storage(entry.second) && entry.second.shape() == array.shape();
    });
  };
  // An array with no elements and one more dimension tells the others the shape and dtype.
  NamedArrays small;
  for (const auto& [name, array] : snapshot.arrays) {
    if (array.dim() < static_cast<int>(Shape::max_size) && is_large(name, array)) {
      small[fmt::format("{}/{}", layouts_folder, name)] =
          Array::empty(array.shape().inserted(0, 0), array.dtype());
    } else {
      small[name] = array;
    }
  }
  NamedArrays own = hand_out(group, small, snapshot.differences);
  for (const auto& [name, layout] : arrays_under(layouts_folder, own)) {
    own.erase(fmt::format("{}/{}", layouts_folder, name));
    const Shape shape = layout.shape().erased(0);
    const RootsArray remote{group, name, shape.numel(), layout.dtype(),
                            group.rank() == 0 ? snapshot.arrays.at(name) : Array()};
    own[name] = read_on_demand(shape, layout.dtype(), remote);
  }
  return own;
}

NamedArrays arrays_of_rank(const Snapshot& snapshot, int rank) {
  return changed(snapshot.arrays, arrays_under(std::to_string(rank), snapshot.differences));
}

}  // namespace lockstep::detail
