#include <algorithm>
#include <ostream>

#include <lockstep/array/core/format.h>
#include <lockstep/array/shape.h>

namespace lockstep {

Shape Shape::with(std::size_t index, std::int64_t size) const {
  Shape result = *this;
  result[index] = size;
  return result;
}

Shape Shape::inserted(std::size_t index, std::int64_t size) const {
  Shape result = *this;
  result.push_back(size);
  std::rotate(&result[index], result.end() - 1, result.end());
  return result;
}

Shape Shape::erased(std::size_t index) const {
  Shape result = slice(0, checked(index));
  for (const std::int64_t size : slice(index + 1, size_)) result.push_back(size);
  return result;
}

Shape Shape::slice(std::size_t begin, std::size_t end) const {
  Shape result;
  for (std::size_t index = begin; index < end; ++index) result.push_back((*this)[index]);
  return result;
}

void Shape::refuse_index(std::size_t index) const {
  detail::fail("Shape: {} has no dimension {}", *this, static_cast<std::int64_t>(index));
}

void Shape::refuse_growth() const {
  detail::fail("Shape: {} cannot grow, since the limit is {} dimensions", *this, max_size);
}

std::string to_string(const Shape& shape) {
  std::string text = "[";
  for (const std::int64_t size : shape) {
    if (text.size() > 1) text += ", ";
    text += std::to_string(size);
  }
  return text + "]";
}

std::ostream& operator<<(std::ostream& out, const Shape& shape) { return out << to_string(shape); }

}  // namespace lockstep
