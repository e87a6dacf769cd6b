// The inside of an Array, for the layers of the library.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string_view>
#include <utility>

#include <lockstep/array/array.h>
#include <lockstep/array/core/geometry.h>

namespace lockstep::detail {

class StorageSource;

/// One allocation, shared by all the views of it.
struct Storage {
  Storage(void* first_byte, std::size_t size, Device home, std::shared_ptr<void> keeper);
  /// Serial numbers rise, so they tell which storages existed at some moment.
  static std::uint64_t next_serial();

  std::byte* data;
  std::size_t bytes;
  Device device;
  std::shared_ptr<void> owner;
  std::uint64_t serial = next_serial();
  std::atomic<std::uint64_t> version = 0;
  bool borrowed = false;  ///< From Array::wrap(), so its owner can still reach the memory.
  /// The latest version that a recorded graph depends on.
  std::atomic<std::uint64_t> version_in_graph = UINT64_MAX;
  std::shared_ptr<Storage> preserved;  ///< A copy of an earlier version. See preserve_for_graph().
  std::shared_ptr<StorageSource> source;  ///< If set, `data` may be null. See residency.h.
};

struct ArrayAccess {
  static const std::shared_ptr<Storage>& storage(const Array& array) { return array.storage_; }
  static std::int64_t offset(const Array& array) { return array.offset_; }

  /// All of a storage, in row-major order.
  static Array whole(std::shared_ptr<Storage> storage, const Shape& shape, Dtype dtype) {
    Array array;
    array.storage_ = std::move(storage);
    array.shape_ = shape;
    array.strides_ = contiguous_strides(shape);
    array.dtype_ = dtype;
    return array;
  }

  /// Another view of the same storage. Nothing is checked.
  static Array view(Array array, const Shape& shape, const Shape& strides, std::int64_t offset) {
    array.shape_ = shape;
    array.strides_ = strides;
    array.offset_ = offset;
    return array;
  }

  /// The same view of another storage, which is laid out alike.
  static Array rebased(Array array, std::shared_ptr<Storage> storage) {
    array.storage_ = std::move(storage);
    return array;
  }

  /// A handle that require_writable() refuses for as long as `condition` holds; null for never.
  static Array read_only_while(Array array, bool (*condition)()) {
    array.read_only_while_ = condition;
    return array;
  }
  static bool is_read_only(const Array& array) {
    return array.read_only_while_ != nullptr && array.read_only_while_();
  }
};

void require_defined(std::string_view op, const Array&);
/// Refuses an array in which one element stands for several, as after expand().
void require_distinct_elements(std::string_view op, const Array&);
/// For writers that record no history: also refuses the array of a tensor that requires grad, while
/// grad mode is on.
void require_writable(std::string_view op, const Array&);

/// Whether nothing else can see this array's memory, all of which it covers.
bool is_sole_owner(const Array&);

/// All the bytes of a storage. Writes through this handle are not logged and bump no version.
Array raw_bytes(const std::shared_ptr<Storage>&);

/// Notes that a backward may read the array's present values.
void note_use_by_graph(const Array&);
/// For the library to call before a write that the user did not ask for, such as the average of a
/// buffer. If a graph depends on the present values, they are copied to Storage::preserved.
void preserve_for_graph(const Array&);
/// The array as it was at `version`, or an undefined one if those values are gone.
Array at_version(const Array&, std::uint64_t version);

/// New memory whose dimensions lie in the same order as those of `model`.
Array empty_like(const Array& model, Dtype);

}  // namespace lockstep::detail
