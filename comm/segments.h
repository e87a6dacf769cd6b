// The collectives that the library's own layers use beside those of Group. They all block.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include <lockstep/array/event.h>
#include <lockstep/comm/group.h>

namespace lockstep::detail {

struct Segment {
  Array array;  ///< Contiguous, on any device.
  ReduceOp op = ReduceOp::sum;
  bool weighted = false;  ///< Only for a sum of floating-point values.
  EventHandle ready;      ///< When its device has the values. Null for after all the work so far.
};

/// What one rank brings to the weighted segments.
struct Weight {
  double scale = 1;
  double count = 1;
};

/// Reduces every segment in place, under one handshake, and returns the sum of the ranks' counts.
/// A weighted segment becomes the sum over ranks of scale * x, divided by that total unless it is
/// 0. A rank whose scale is 0 adds nothing, whatever its memory holds. In a group of one whose
/// scale equals its count, nothing is touched; otherwise it only enqueues the scaling.
double all_reduce_segments(const Group&, std::span<const Segment>, Weight = {});

/// Every rank's text, in rank order.
std::vector<std::string> all_gather_text(const Group&, const std::string& text);

/// How many collectives this rank has begun in the group.
std::uint64_t handshake_count(const Group&);

}  // namespace lockstep::detail
