// What stands behind a StoredArray.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <span>
#include <string>

#include <lockstep/array/files/stored_array.h>

namespace lockstep::detail {

/// Any number of threads may read one.
class RowSource {
 public:
  virtual ~RowSource() = default;
  virtual Shape shape() const = 0;
  virtual Dtype dtype() const = 0;
  /// The rows exist, and there is memory for them. An array of no dimensions has the one row 0.
  virtual Array rows(std::span<const std::int64_t> indices) const = 0;
};

StoredArray held_rows(std::string origin, const Array&);
StoredArray mapped_npy_rows(const std::filesystem::path&);

/// The arrays of an npz file. Those that are not wanted are left undefined.
std::map<std::string, Array> read_npz(const std::filesystem::path&,
                                      const std::function<bool(const std::string&)>& is_wanted);

}  // namespace lockstep::detail
