// The files of one saved state, as docs/resuming.md describes them.
#pragma once

#include <filesystem>
#include <string_view>

#include <lockstep/array/error.h>
#include <lockstep/train/state/snapshot.h>

namespace lockstep::detail {

/// The state may well be whole, but only a later release can tell.
struct NewerStateFormat : Error {
  using Error::Error;
};

/// Whether it can name a part, and so a file.
bool is_part_name(std::string_view);

/// Whether the folder holds the files of a state, whole or not, under whatever name.
bool is_state_folder(const std::filesystem::path&);

/// Into an empty folder. When it returns, every file is on the disk.
void write_state(const std::filesystem::path& folder, const Snapshot&);
/// Checks every byte against its checksum. An Error names the file that is damaged.
void verify_state(const std::filesystem::path& folder);
/// Verifies, then reads.
Snapshot read_state(const std::filesystem::path& folder);

}  // namespace lockstep::detail
