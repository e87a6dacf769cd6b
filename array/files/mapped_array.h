#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>

#include <lockstep/array/files/npy_header.h>

namespace lockstep::detail {

/// An array that stays in its file, which is mapped into memory and may be far larger than that.
/// Any number of threads may read it.
class MappedArray {
 public:
  /// The elements start where `file` has been read to. Errors here do not name the file yet.
  MappedArray(std::filesystem::path, InputFile file, const NpyHeader& layout);

  const std::filesystem::path& path() const { return path_; }
  Shape shape() const { return layout_.shape; }

  /// A copy of `run` rows from each of `starts` on, all stacked along dimension 0. They must exist.
  Array rows(std::span<const std::int64_t> starts, std::int64_t run = 1) const;

 private:
  void require_whole() const;

  std::filesystem::path path_;
  NpyHeader layout_;
  Descriptor descriptor_;
  std::uint64_t begin_ = 0;  ///< Of the elements in the file, in bytes.
  std::uint64_t end_ = 0;
  std::shared_ptr<const char> mapping_;
};

}  // namespace lockstep::detail
