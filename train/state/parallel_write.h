// Writes the files of a state straight from the ranks' memory, so that a save copies no more than a
// few MiB at a time, however large the model is.
//
// The files are those that write_state() would make. Rank 0 lays them out, and writes the headers
// and its whole arrays. Each rank writes its slices of the sharded arrays at their offsets, or
// sends them to rank 0 if it cannot see the folder. The checksums are computed from memory, piece
// by piece, and joined. So reading the files back shows if a file system has lost some rank's
// writes.
#pragma once

#include <filesystem>
#include <functional>

#include <lockstep/train/state/snapshot.h>

namespace lockstep::detail {

/// Brings the files to the disk, adds the manifest and verifies the state. It needs no other rank
/// and no array, and throws if any rank's part of the writing has failed.
using FinishWriting = std::function<void()>;

/// A collective. `folder` is empty, and has the same name on every rank. The result is for rank 0.
FinishWriting write_in_parallel(const Group&, const Snapshot& own,
                                const std::filesystem::path& folder, bool all_see_folder);

}  // namespace lockstep::detail
