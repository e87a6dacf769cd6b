#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include <lockstep/comm/core/segments.h>

namespace lockstep::detail {

/// What each rank has to tell the others about a step. It is all-reduced with the last bucket,
/// after which every rank holds the same ledger, and so takes the same decisions.
///
/// Entries are reduced by their maximum: a flag ends up set if any rank set it.
class Ledger {
 public:
  /// Each parameter has these.
  enum class Flag {
    used,       ///< The parameter has a gradient.
    late,       ///< Some of that gradient missed its bucket.
    trainable,  ///< The parameter requires grad.
  };
  /// The step has these.
  enum class Figure {
    failed,    ///< 1 if backward threw.
    steps,     ///< The optimizer steps since the last synchronisation.
    plain,     ///< 1 if a pass came with no count.
    weighed,   ///< 1 if passes came with counts that a plain pass cannot be weighed against.
    checksum,  ///< A hash of the parameters, on some steps.
  };

  Ledger(std::size_t parameters, std::size_t buffers)
      : first_buffer_(flag_count * parameters),
        flags_(Array::zeros({static_cast<std::int64_t>(first_buffer_ + buffers)}, Dtype::uint8)),
        figures_(Array::zeros({2 * figure_count}, Dtype::int64)) {}

  void set(Flag flag, std::size_t parameter, bool value) { at(index(flag, parameter)) = value; }
  bool get(Flag flag, std::size_t parameter) const { return at(index(flag, parameter)) != 0; }
  void set_buffer_changed(std::size_t buffer, bool value) { at(first_buffer_ + buffer) = value; }
  bool buffer_changed(std::size_t buffer) const { return at(first_buffer_ + buffer) != 0; }

  void set(Figure figure, std::int64_t value) {
    pair(figure)[0] = value;
    pair(figure)[1] = ~value;  // The maximum of the complements gives the minimum.
  }
  bool on_any_rank(Figure figure) const { return pair(figure)[0] > 0; }
  bool differs_between_ranks(Figure figure) const { return pair(figure)[0] != ~pair(figure)[1]; }

  std::vector<Segment> segments() const {
    return {{flags_, ReduceOp::max}, {figures_, ReduceOp::max}};
  }

 private:
  static constexpr auto flag_count = static_cast<std::size_t>(Flag::trainable) + 1;
  static constexpr auto figure_count = static_cast<std::int64_t>(Figure::checksum) + 1;

  static std::size_t index(Flag flag, std::size_t parameter) {
    return (flag_count * parameter) + static_cast<std::size_t>(flag);
  }
  std::uint8_t& at(std::size_t place) const { return flags_.data<std::uint8_t>()[place]; }
  std::int64_t* pair(Figure figure) const {
    return figures_.data<std::int64_t>() + (2 * static_cast<std::int64_t>(figure));
  }

  std::size_t first_buffer_;
  Array flags_;
  Array figures_;
};

}  // namespace lockstep::detail
