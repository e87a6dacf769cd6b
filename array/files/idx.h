#pragma once

#include <filesystem>

#include <lockstep/array/array.h>

namespace lockstep {

/// Reads the format of MNIST, gzipped or not, whatever its name. int8 and int16 become int32.
Array load_idx(const std::filesystem::path&);

}  // namespace lockstep
