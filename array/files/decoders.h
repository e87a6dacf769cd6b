// The readers that need a library of their own. Each is a plugin, in array/files/plugins, so that a
// program pays for that library only if it reads such a file.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include <lockstep/array/files/row_source.h>
#include <lockstep/base/fail.h>
#include <lockstep/base/plugin.h>

namespace lockstep::detail {

// Errors here give only the cause. The caller adds the file's name.

struct Hdf5Decoder {
  static constexpr const char* plugin = "hdf5";
  static constexpr const char* needs = "HDF5 (libhdf5-dev)";

  /// The paths of all the datasets, without the leading slash.
  std::vector<std::string> (*list)(const std::string& file);
  /// Null if there is no such dataset.
  std::shared_ptr<RowSource> (*open)(const std::string& file, const std::string& dataset);
};

/// One member of a zip archive, read from front to back.
class ZipMember {
 public:
  virtual ~ZipMember() = default;
  virtual std::uint64_t remaining() const = 0;
  /// Reading the last byte verifies the checksum.
  virtual void read(void* destination, std::size_t count) = 0;
};

struct ZipDecoder {
  static constexpr const char* plugin = "zip";
  static constexpr const char* needs = "libzip (libzip-dev)";

  void (*for_each_member)(const std::string& file,
                          const std::function<void(const std::string& name, ZipMember&)>&);
};

struct ImageDecoder {
  static constexpr const char* plugin = "images";
  static constexpr const char* needs = "libjpeg and libspng (libjpeg-dev, libspng-dev)";
  /// Gives uint8 [height, width, 3] to decode into, or refuses the size.
  using Allocate = Array (*)(std::uint64_t height, std::uint64_t width);

  Array (*jpeg)(std::string_view bytes, Allocate);
  Array (*png)(std::string_view bytes, Allocate);
};

/// Loads the plugin, which exports its table as `lockstep_decoder`.
template <class Decoder>
const Decoder& decoder() {
  const void* table = load_plugin_symbol(Decoder::plugin, "lockstep_decoder");
  if (table == nullptr) {
    fail("reading it needs {}, but Lockstep was built without. Install that, and build again",
         Decoder::needs);
  }
  return *static_cast<const Decoder*>(table);
}

}  // namespace lockstep::detail
