#pragma once

#include <filesystem>

#include <lockstep/array/array.h>

namespace lockstep {

/// Decodes a JPEG or PNG file, whatever its name, to uint8 [3, height, width]: red, green and blue.
/// As in torchvision, transparency and an EXIF orientation are ignored.
Array load_image(const std::filesystem::path&);

}  // namespace lockstep
