#pragma once

#include <filesystem>
#include <map>
#include <string>

#include <lockstep/array/array.h>

namespace lockstep {

/// int8, int16 and uint16 become int32, and uint32 becomes int64. Given an index, such as
/// model.safetensors.index.json, it loads all the files that the index names.
std::map<std::string, Array> load_safetensors(const std::filesystem::path&);

/// The same, but an array is read only when it is first used, so the file must not be changed in
/// place meanwhile. A module's load_state_dict() reads them one at a time and keeps none, and of a
/// sharded parameter it reads only this rank's slice.
std::map<std::string, Array> open_safetensors(const std::filesystem::path&);

/// The file's `__metadata__`. It reads none of the arrays.
std::map<std::string, std::string> load_safetensors_metadata(const std::filesystem::path&);

/// A save that fails leaves what the path held before. The format cannot say that arrays share
/// memory, so tied ones are written once under each name. The default metadata says that the
/// layouts are PyTorch's, which older releases of transformers demand.
void save_safetensors(const std::filesystem::path&, const std::map<std::string, Array>&,
                      const std::map<std::string, std::string>& metadata = {{"format", "pt"}});

}  // namespace lockstep
