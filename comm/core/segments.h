// The collectives that the library's own layers use beside those of Group. They all block.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <lockstep/array/core/event.h>
#include <lockstep/comm/core/handshake.h>
#include <lockstep/comm/core/index_range.h>
#include <lockstep/comm/group.h>

namespace lockstep::detail {

/// One array of a coalesced all-reduce.
struct Segment {
  Array array;  ///< Contiguous, on any device.
  ReduceOp op = ReduceOp::sum;
  bool weighted =
      false;          ///< Whether the Weight applies. Only a floating-point sum may be weighted.
  EventHandle ready;  ///< When its device has the values. Null means after all the work so far.
  /// float16 or bfloat16, to compress a sum of float32 on its way between nodes. The host still
  /// adds it up in float32. Other dtypes travel as they are.
  std::optional<Dtype> travels_as;
  /// Lets NCCL return once the reduction is in its stream. The caller must follow it with a segment
  /// on the same GPU that does not, whose end is then the end of both. All ranks set it, or none.
  bool may_stay_in_flight = false;
};

/// Reduces every segment in place, under one handshake, and returns the sum of the ranks' counts.
/// A weighted segment becomes the sum over ranks of scale * x, divided by that total unless it is
/// 0. A rank whose scale is 0 adds nothing, whatever its memory holds. A group of one only enqueues
/// the scaling, and touches nothing if its scale equals its count.
///
/// `settled_count` is the total, from a caller that knows it already and knows that all ranks make
/// this very call with their arrays on the host. All ranks give it, or none. It saves the handshake
/// between nodes.
double all_reduce_segments(const Group&, std::span<const Segment>, Weight = {},
                           std::optional<double> settled_count = {});

/// Every rank's text, in rank order.
std::vector<std::string> all_gather_text(const Group&, const std::string& text);

/// The number of nodes, which are sets of ranks that share memory.
int node_count(const Group&);

/// Whether the bits of a sum on the host depend on neither its length nor its place.
bool has_fixed_order_of_sums(const Group&);

/// While it lives, a wait in the group that lasts longer than `seconds` aborts it with `reason`.
/// The thread that waits does so itself, so this works where MPI allows no other thread.
class WaitLimit {
 public:
  WaitLimit(Group, double seconds, std::string reason);
  WaitLimit(const WaitLimit&) = delete;
  WaitLimit& operator=(const WaitLimit&) = delete;
  ~WaitLimit();

 private:
  Group group_;
};

/// Whether this rank knows that the group has been aborted, or has lost a rank.
bool is_broken(const Group&);

/// How many collectives this rank has begun in the group.
std::uint64_t handshake_count(const Group&);

/// A rank's part of so many elements. It starts at a multiple of 64, so a kernel meets the same
/// vectors in it as in the whole.
IndexRange range_of_rank(std::int64_t elements, int ranks, int rank);
/// The elements of a one-dimensional array that range_of_rank() gives to a rank.
Array slice_of_rank(const Array& flat, int ranks, int rank);

/// A coalesced all-gather in place: each array is up to date only in this rank's slice_of_rank(),
/// and gets the other ranks' slices. Arrays of one size would pair up whatever they hold, so
/// `contents` must be a digest of what they are.
void gather_in_place(const Group&, std::span<const Array> flats, Call::Kind,
                     std::uint64_t contents);

/// A coalesced, weighted reduce-scatter: slices[i], which is new, gets this rank's slice_of_rank()
/// of what all_reduce_segments() would leave in flats[i]. Returns the sum of the ranks' counts.
double reduce_scatter_slices(const Group&, std::span<const Array> flats,
                             std::span<const Array> slices, Weight, std::uint64_t contents);

/// One array of at least that many bytes, which is the same memory on every rank. Undefined if the
/// group is not one node, or there is no room.
Array allocate_common(const Group&, std::size_t bytes);

/// Returns once other ranks have made the condition true, and throws if the group breaks first.
using WaitForPeers = std::function<void(const std::function<bool()>& condition)>;
/// A collective in which the ranks compute, and synchronise through common memory. No rank starts
/// `work` before all have called. Only the waits count as time blocked.
void run_on_common_memory(const Group&, Call::Kind,
                          const std::function<void(const WaitForPeers&)>& work);

/// As in "rank 1", or "rank 1 (rank 3 of the job)".
std::string name_in_group(const Group&, int rank);

/// The lowest rank of the group that is on this rank's machine.
int first_rank_on_machine(const Group&);

/// A collective: that rank runs `action`, which may take as long as a disk needs. If that throws,
/// every rank throws the same message.
void on_one_rank(const Group&, int rank, const std::function<void()>& action);
inline void on_rank_zero(const Group& group, const std::function<void()>& action) {
  on_one_rank(group, 0, action);
}

}  // namespace lockstep::detail
