#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <iosfwd>
#include <string>
#include <vector>

namespace lockstep {

/// A range of up to eight sizes, stored inline. Strides and lists of dimensions use it too.
class Shape {
 public:
  using value_type = std::int64_t;
  using const_iterator = const std::int64_t*;
  static constexpr std::size_t max_size = 8;

  Shape() = default;
  Shape(std::initializer_list<std::int64_t> sizes) {
    for (const std::int64_t size : sizes) push_back(size);
  }
  explicit Shape(const std::vector<std::int64_t>& sizes) {
    for (const std::int64_t size : sizes) push_back(size);
  }

  std::size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  std::int64_t operator[](std::size_t index) const { return sizes_[checked(index)]; }
  std::int64_t& operator[](std::size_t index) { return sizes_[checked(index)]; }
  const std::int64_t* begin() const { return sizes_.data(); }
  const std::int64_t* end() const { return sizes_.data() + size_; }
  std::int64_t* begin() { return sizes_.data(); }
  std::int64_t* end() { return sizes_.data() + size_; }
  bool operator==(const Shape&) const = default;

  void push_back(std::int64_t size) {
    if (size_ == max_size) refuse_growth();
    sizes_[size_++] = size;
  }
  Shape with(std::size_t index, std::int64_t size) const;
  Shape inserted(std::size_t index, std::int64_t size) const;
  Shape erased(std::size_t index) const;
  Shape slice(std::size_t begin, std::size_t end) const;

  /// The product of the sizes.
  std::int64_t numel() const {
    std::int64_t product = 1;
    for (const std::int64_t size : *this) product *= size;
    return product;
  }

 private:
  std::size_t checked(std::size_t index) const {
    if (index >= size_) refuse_index(index);
    return index;
  }
  [[noreturn]] void refuse_index(std::size_t) const;
  [[noreturn]] void refuse_growth() const;

  std::array<std::int64_t, max_size> sizes_{};
  std::size_t size_ = 0;
};

/// As in "[2, 3]".
std::string to_string(const Shape&);
std::ostream& operator<<(std::ostream&, const Shape&);

}  // namespace lockstep
