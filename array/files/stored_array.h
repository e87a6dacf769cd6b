#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <utility>

#include <lockstep/array/array.h>

namespace lockstep {

namespace detail {
class RowSource;
}

/// An array in a file, which is read by rows. Copies are handles, and any thread may use one.
class StoredArray {
 public:
  /// For the library. Programs call open_array().
  StoredArray(std::string origin, std::shared_ptr<const detail::RowSource> source)
      : origin_(std::move(origin)), source_(std::move(source)) {}

  Shape shape() const;
  Dtype dtype() const;
  const std::string& origin() const { return origin_; }  ///< The file and the name, for messages.

  /// These places along dimension 0, in this order.
  Array rows(std::span<const std::int64_t> indices) const;
  Array read() const;  ///< All of it.

 private:
  std::string origin_;
  std::shared_ptr<const detail::RowSource> source_;
};

/// Opens an npy file, or the array `name` of an npz, HDF5 or NetCDF-4 file. The contents decide
/// which it is. An array of an npz file is loaded whole, and the others stay in their files.
StoredArray open_array(const std::filesystem::path&, const std::string& name = {});

}  // namespace lockstep
