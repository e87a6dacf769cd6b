#include <ostream>

#include <lockstep/array/array.h>
#include <lockstep/array/core/format.h>

namespace lockstep {
namespace {

constexpr std::int64_t most_elements_shown_whole = 1000;
constexpr std::int64_t edge = 3;

std::string element_text(const Array& element) {
  if (element.dtype() == Dtype::boolean) return element.item<bool>() ? "true" : "false";
  if (is_floating(element.dtype())) return fmt::format("{:.6g}", element.item<double>());
  return std::to_string(element.item<std::int64_t>());
}

std::string nested_text(const Array& array, std::size_t depth, bool abridged) {
  if (array.dim() == 0) return element_text(array);
  const std::string separator = array.dim() == 1 ? ", " : ",\n" + std::string(depth + 1, ' ');
  const std::int64_t count = array.size(0);
  std::string text = "[";
  for (std::int64_t index = 0; index < count; ++index) {
    if (index > 0) text += separator;
    if (abridged && index == edge && count > 2 * edge) {
      text += "..." + separator;
      index = count - edge;
    }
    text += nested_text(array.select(0, index), depth + 1, abridged);
  }
  return text + "]";
}

}  // namespace

std::string to_string(const Array& array) {
  if (!array.defined()) return "undefined";
  if (array.numel() == 0) return "[]";
  return nested_text(array.to(Device()), 0, array.numel() > most_elements_shown_whole);
}

std::ostream& operator<<(std::ostream& out, const Array& array) { return out << to_string(array); }

}  // namespace lockstep
