// One saved state: in memory, on the disk, and on its way between the ranks.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <set>
#include <string>
#include <string_view>

#include <lockstep/base/error.h>
#include <lockstep/comm/group.h>

namespace lockstep::detail {

using NamedArrays = std::map<std::string, Array>;

/// One saved state, in the memory of rank 0.
struct Snapshot {
  std::int64_t step = 0;
  int ranks = 1;
  std::map<std::string, std::string> settings;
  std::set<std::string> parts;
  NamedArrays arrays;  ///< Rank 0's, named "PART/NAME".
  /// Where other ranks differ from rank 0, named "RANK/own/PART/NAME" or "RANK/absent/PART/NAME".
  NamedArrays differences;
};

/// The arrays whose names start with "FOLDER/", without that start.
inline NamedArrays arrays_under(const std::string& folder, const NamedArrays& arrays) {
  const std::string prefix = folder + '/';
  NamedArrays found;
  for (auto entry = arrays.lower_bound(prefix);
       entry != arrays.end() && entry->first.starts_with(prefix); ++entry) {
    found.emplace(entry->first.substr(prefix.size()), entry->second);
  }
  return found;
}

/// The reverse of arrays_under().
inline void put_under(const std::string& folder, NamedArrays arrays, NamedArrays& into) {
  const std::string prefix = folder + '/';
  for (auto next = into.lower_bound(prefix); !arrays.empty(); ++next) {
    auto entry = arrays.extract(arrays.begin());
    entry.key().insert(0, prefix);
    next = into.insert(next, std::move(entry));
  }
}

bool has_sharded_arrays(const NamedArrays&);

/// The name in Snapshot::differences of an array that is that rank's own.
std::string own_array_name(int rank, const std::string& name);

// ---- on the disk, as docs/resuming.md describes it ----------------------------------------------

/// The state may well be whole, but only a later release can tell.
struct NewerStateFormat : Error {
  using Error::Error;
};

/// Whether a part, and so its file, may have this name.
bool is_part_name(std::string_view);

/// Whether the folder holds the files of a state, whole or not, under whatever name.
bool is_state_folder(const std::filesystem::path&);

/// Writes into an empty folder. When it returns, every file is on the disk.
void write_state(const std::filesystem::path& folder, const Snapshot&);

// The steps of that, for ranks that write the files together.
struct FileChecksum {
  std::uint64_t bytes = 0;
  std::uint32_t crc = 0;
};
using FileChecksums = std::map<std::string, FileChecksum>;
/// The arrays in each safetensors file.
std::map<std::string, NamedArrays> files_of(const Snapshot&);
void write_manifest(const std::filesystem::path& folder, const Snapshot&, const FileChecksums&);

/// Checks every byte against its checksum. An Error names the file that is damaged.
void verify_state(const std::filesystem::path& folder);
/// Verifies nothing but the manifest. An array is read when it is used.
Snapshot open_state(const std::filesystem::path& folder);
/// Verifies, then opens.
Snapshot read_state(const std::filesystem::path& folder);

// ---- between rank 0, which alone sees the disk, and the other ranks -----------------------------

/// Named arrays as bytes. Only ranks of this job read them, so unpacking checks nothing.
std::string pack_arrays(const NamedArrays&);
NamedArrays unpack_arrays(std::string_view bytes);
std::int64_t hash_of_array(const Array&);

/// A collective. On rank 0, how the other ranks' arrays differ from its own, named as in Snapshot.
/// Only what differs travels, so replicated weights cost each rank one pass to hash them. Sharded
/// arrays are left out.
NamedArrays gather_differences(const Group&, const NamedArrays& own);

/// A collective: the root's `arrays`, changed by what its `differences` say of this rank.
NamedArrays hand_out(const Group&, const NamedArrays& arrays, const NamedArrays& differences,
                     int root = 0);
/// A collective, for ranks that cannot hold all of rank 0's arrays at once. As hand_out(), but an
/// array that has the shape of one in `sharded` is sent in pieces, when all ranks read it.
NamedArrays hand_out_on_demand(const Group&, const Snapshot&, const NamedArrays& sharded);
/// The same as hand_out(), for a rank that has opened the state itself.
NamedArrays arrays_of_rank(const Snapshot&, int rank);

}  // namespace lockstep::detail
