// The interface between a group's collectives and what carries their data.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include <lockstep/comm/core/handshake.h>
#include <lockstep/comm/core/link.h>
#include <lockstep/comm/core/segments.h>
#include <lockstep/comm/core/staging.h>

namespace lockstep::detail {

/// Point-to-point transfers that run together, as between ncclGroupStart and ncclGroupEnd.
struct MessageBatch {
  std::vector<Message> sends;
  std::vector<Message> receives;
};

/// One array of an all-gather. Rank r contributes sizes[r] rows of `joined`.
struct GatherBuffers {
  Array own;  ///< This rank's rows. They may be in their place in `joined` already.
  Array joined;
  Group::Sizes sizes;
};

/// Moves and reduces the data of one group. The implementations are MPI with shared memory
/// (comm/mpi), NCCL (comm/nccl), and local_transport() for a group of one.
///
/// A call is one step of a collective, after its handshake, and the ranks make matching calls. Its
/// work starts after the `ready` events of its arguments, not after the device's later work. It
/// returns the event at which it is complete, which may be null. The caller must wait for that
/// event before it uses the arrays or finishes the collective.
class Transport {
 public:
  virtual ~Transport() = default;

  /// Where to allocate a buffer that receives data meant for the device `home`.
  virtual Device buffer_device(Device home) const = 0;
  /// The payload's values in a buffer that can be sent. It is a copy only if it has to be.
  virtual Payload stage(const Payload&) const = 0;

  // These two take such buffers.
  /// Messages between two ranks pair up in order, and a rank may send to itself.
  [[nodiscard]] virtual EventHandle send_receive(const MessageBatch&, const EventHandle& ready) = 0;
  [[nodiscard]] virtual EventHandle all_gather(std::span<const GatherBuffers>,
                                               const EventHandle& ready) = 0;

  // These take the caller's own arrays, with any strides, and stage them themselves.
  [[nodiscard]] virtual EventHandle broadcast(const Payload&, int root) = 0;
  [[nodiscard]] virtual EventHandle all_reduce(std::span<const Segment>, const Agreement&) = 0;
  /// Changes only root's array.
  [[nodiscard]] virtual EventHandle reduce(const Segment&, int root, const Agreement&) = 0;
  /// Rank r gets sizes[r] rows of the reduction in `result`, which is new and contiguous.
  [[nodiscard]] virtual EventHandle reduce_scatter(const Segment&, const Group::Sizes& sizes,
                                                   const Array& result, const Agreement&) = 0;
};

/// What a group is built from. The transport refers to the link.
struct GroupConfig {
  std::unique_ptr<Link> link;
  std::unique_ptr<HostTransport> host;
};

/// The transport that every group has from the start. It also owns the memory that the ranks of a
/// node share, and makes new groups.
class HostTransport : public Transport {
 public:
  virtual int node_count() const = 0;
  /// A digest of where the segments lie in shared memory, or 0 if none does. Other ranks read such
  /// a segment as soon as the handshake ends, so this waits for its values.
  virtual std::uint64_t placement_digest(std::span<const Segment>) const = 0;

  // Each is a step of a collective.
  /// The descriptors of the ranks of this node. The next call overwrites them.
  virtual std::span<const CallDescriptor> exchange_descriptors(const CallDescriptor&) = 0;
  /// Zeros in shared memory. Undefined if the device is no CPU, or if no memory can be shared.
  virtual Array allocate_shared(const Shape&, Dtype, Device) = 0;
  /// All the local ranks' parts of such memory end to end, as bytes. It is no collective.
  virtual Array all_parts_of(const Array& shared) const = 0;
  /// A new group of the ranks that give the same color.
  virtual GroupConfig split(int color, const GroupOptions&) = 0;
};

/// The transport of a group of one. It only enqueues copies and scaling on the arrays' own devices.
Transport& local_transport();
/// A group of one that does without MPI.
GroupConfig world_of_one(const GroupOptions&);

/// Views of consecutive runs of `sizes` rows.
std::vector<Array> split_rows(const Array&, const Group::Sizes& sizes);
/// The messages of a direct all-gather, in which each rank sends its rows to every other.
MessageBatch direct_all_gather(std::span<const GatherBuffers>, int rank);
/// What the sum of a segment over `ranks` ranks is divided by.
double divisor_of(const Segment&, const Agreement&, int ranks);

}  // namespace lockstep::detail
