#pragma once

#include <filesystem>
#include <map>
#include <string>

#include <lockstep/array/array.h>

namespace lockstep {

/// Reads what numpy.save writes, in either byte order and either memory order, into a row-major
/// array. int8, int16 and uint16 become int32, and uint32 becomes int64.
Array load_npy(const std::filesystem::path&);

/// Reads what numpy.savez and numpy.savez_compressed write, with each array as load_npy() does.
std::map<std::string, Array> load_npz(const std::filesystem::path&);

/// A save that fails leaves what the path held before. NumPy has no bfloat16, so that is refused.
void save_npy(const std::filesystem::path&, const Array&);

}  // namespace lockstep
