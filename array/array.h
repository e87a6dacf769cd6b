#pragma once

#include <cstddef>
#include <cstdint>
#include <iosfwd>
#include <memory>
#include <string>
#include <type_traits>
#include <vector>

#include <lockstep/array/device.h>
#include <lockstep/array/dtype.h>
#include <lockstep/array/shape.h>

namespace lockstep {

namespace detail {
struct Storage;
struct ArrayAccess;

/// The C++ type in which values of T cross into and out of an array.
template <class T, Dtype dtype = dtype_of<T>()>
using Carrier = std::conditional_t<
    is_floating(dtype), std::conditional_t<dtype == Dtype::float32, float, double>,
    std::conditional_t<size_of(dtype) == 1, std::uint8_t,
                       std::conditional_t<dtype == Dtype::int32, std::int32_t, std::int64_t>>>;
}  // namespace detail

/// Strided, typed memory on a device. It has no autograd. Copies share the memory.
/// A negative dimension counts from the last.
class Array {
 public:
  Array() = default;  ///< Undefined.

  static Array empty(const Shape&, Dtype = Dtype::float32, Device = {});
  static Array full(const Shape&, double value, Dtype = Dtype::float32, Device = {});
  static Array zeros(const Shape&, Dtype = Dtype::float32, Device = {});
  /// Row-major memory of the caller's, with no copy. `owner` lives as long as any view does.
  static Array wrap(void* data, const Shape&, Dtype, std::shared_ptr<void> owner = {}, Device = {});
  /// A copy of row-major values, with the dtype of T.
  template <class T>
  static Array from_vector(const std::vector<T>& values, const Shape& shape) {
    const std::vector<detail::Carrier<T>> carried(values.begin(), values.end());
    return copy_of(carried.data(), carried.size(), shape, dtype_of<T>());
  }

  bool defined() const { return storage_ != nullptr; }
  Shape shape() const { return shape_; }
  Shape strides() const { return strides_; }  ///< In elements.
  int dim() const { return static_cast<int>(shape_.size()); }
  std::int64_t size(int dim) const;
  std::int64_t stride(int dim) const;
  std::int64_t numel() const { return shape_.numel(); }
  std::size_t nbytes() const { return static_cast<std::size_t>(numel()) * size_of(dtype_); }
  Dtype dtype() const { return dtype_; }
  Device device() const;
  bool is_contiguous() const;
  /// Whether both are views of one allocation, whether or not their elements overlap.
  bool shares_memory_with(const Array& other) const {
    return defined() && storage_ == other.storage_;
  }

  /// The first element. Call mark_changed() before writing through it, and synchronize() first on
  /// a device with a stream.
  template <class T = void>
  T* data() const {
    return static_cast<T*>(address());
  }
  /// The version counter of this memory, by which autograd notices a write through any view.
  std::uint64_t version() const;
  void mark_changed() const;

  // Views, which share the memory.
  Array reshape(const Shape&) const;  ///< One size may be -1. Copies where no view can do it.
  Array permute(const Shape& dims) const;
  Array transpose(int first, int second) const;
  Array slice(int dim, std::int64_t begin, std::int64_t end, std::int64_t step = 1) const;
  Array select(int dim, std::int64_t index) const;
  Array unsqueeze(int dim) const;
  Array expand(const Shape&) const;

  // Each of these three returns the array itself if it is already as asked.
  Array contiguous() const;
  Array to(Dtype) const;
  Array to(Device) const;
  Array clone() const;

  /// Broadcasts, converts and fetches `source` from another device, as needed.
  void copy_(const Array& source) const;
  void fill_(double value) const;

  /// In row-major order, converted to T.
  template <class T>
  std::vector<T> to_vector() const {
    std::vector<detail::Carrier<T>> carried(static_cast<std::size_t>(numel()));
    read(carried.data(), dtype_of<T>());
    if constexpr (std::is_same_v<T, detail::Carrier<T>>) {
      return carried;
    } else {
      return {carried.begin(), carried.end()};
    }
  }
  template <class T>
  T item() const {
    detail::Carrier<T> carried{};
    read_item(&carried, dtype_of<T>());
    return static_cast<T>(carried);
  }

 private:
  friend detail::ArrayAccess;

  static Array copy_of(const void* values, std::size_t count, const Shape&, Dtype);
  void* address() const;
  void read(void* destination, Dtype) const;
  void read_item(void* destination, Dtype) const;

  std::shared_ptr<detail::Storage> storage_;
  Shape shape_;
  Shape strides_;
  std::int64_t offset_ = 0;
  Dtype dtype_ = Dtype::float32;
  bool (*read_only_while_)() = nullptr;
};

/// The values in nested brackets. A large array is shown by its edges.
std::string to_string(const Array&);
std::ostream& operator<<(std::ostream&, const Array&);

}  // namespace lockstep
