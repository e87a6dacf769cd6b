#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include <lockstep/comm/core/segments.h>

namespace lockstep::detail {

/// What each rank has to tell the others about a step. It travels with the last bucket, after which
/// every rank holds the same ledger, and so takes the same decisions.
///
/// Entries combine by their maximum: a mark ends up set if any rank set it.
class Ledger {
 public:
  enum class Mark {
    used,       ///< The parameter has a gradient.
    late,       ///< Some of that gradient missed its bucket.
    trainable,  ///< The parameter requires grad.
  };
  enum class Figure {
    failed,    ///< 1 if backward threw.
    steps,     ///< Optimizer steps since the last synchronisation.
    plain,     ///< 1 if a pass came with no count.
    weighed,   ///< 1 if passes came with counts that a plain pass cannot be weighed against.
    checksum,  ///< Of the parameters, on some steps.
  };
  struct Range {
    std::int64_t lowest;
    std::int64_t highest;
  };

  Ledger(std::size_t parameters, std::size_t buffers);

  void set(Mark, std::size_t parameter, bool value);
  bool get(Mark, std::size_t parameter) const;
  void set_buffer_changed(std::size_t buffer, bool value);
  bool buffer_changed(std::size_t buffer) const;
  void set(Figure, std::int64_t value);
  Range get(Figure) const;  ///< Over all ranks, once the ledger has travelled.

  std::vector<Segment> segments() const;

 private:
  std::uint8_t& mark(Mark, std::size_t parameter) const;
  std::uint8_t& buffer_mark(std::size_t buffer) const;
  std::int64_t* pair(Figure) const;

  std::size_t parameters_;
  Array marks_;
  Array figures_;  ///< Each beside its complement, whose maximum gives the minimum.
};

}  // namespace lockstep::detail
