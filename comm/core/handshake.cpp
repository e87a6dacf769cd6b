// The handshake is an all-reduce of the ranks' descriptors. Its result is the first mismatch
// between their calls, the sum of their counts, and whether all of them are on GPUs. On one node,
// each rank reads all descriptors from shared memory after one barrier. Across nodes, the ranks use
// recursive doubling: in step k, each swaps its summary so far with the rank 2^k away.
//
// The messages have one size for every kind of call, so they pair up even when the calls differ.
// That is why a mismatch is an error here, where MPI or NCCL would hang or give wrong values.

#include <fmt/format.h>

#include <array>
#include <bit>
#include <optional>
#include <vector>

#include <lockstep/array/core/format.h>
#include <lockstep/base/fail.h>
#include <lockstep/base/hash.h>
#include <lockstep/comm/core/handshake.h>
#include <lockstep/comm/core/transport.h>

namespace lockstep::detail {
namespace {

constexpr const char* advice_on_threads =
    ", from another thread. Give each thread a duplicate() of its own, or set "
    "LOCKSTEP_CHECK_THREADS=0 if the calls have one order whichever thread makes them";

struct Caller {
  int rank = 0;
  Call call;
};

/// The reduction of the descriptors of some consecutive ranks.
struct Summary {
  Caller first;
  std::optional<Caller> mismatch;  ///< The lowest rank whose call differs from the first one's.
  double count = 0;
  std::optional<std::uint64_t> gpu_segments;  ///< Set if all ranks have a GPU and agree on it.
  std::uint64_t gpus = 0;
};

Summary summary_of(int rank, const CallDescriptor& descriptor) {
  Summary summary{.first = {rank, descriptor.call}, .count = descriptor.weight.count};
  if (descriptor.gpu) {
    summary.gpu_segments = descriptor.gpu_segments;
    summary.gpus = digest_with(digest_with(0, rank), *descriptor.gpu);
  }
  return summary;
}

Summary merge(Summary lower, const Summary& upper) {
  if (!lower.mismatch) {
    lower.mismatch = upper.first.call == lower.first.call ? upper.mismatch : upper.first;
  }
  lower.count += upper.count;
  if (lower.gpu_segments != upper.gpu_segments) lower.gpu_segments.reset();
  lower.gpus += upper.gpus;
  return lower;
}

Summary summarize(std::span<const CallDescriptor> descriptors) {
  Summary summary = summary_of(0, descriptors.front());
  for (int rank = 1; rank < std::ssize(descriptors); ++rank) {
    summary = merge(summary, summary_of(rank, descriptors[rank]));
  }
  return summary;
}

void send(Link& link, int peer, const Summary& summary) {
  link.exchange(std::array{Message{peer, pack(summary)}}, {});
}

/// Receives a summary from `peer`, while any `sends` go out.
Summary receive(Link& link, int peer, std::span<const Message> sends = {}) {
  const Message theirs{peer, pack(Summary{})};
  link.exchange(sends, {&theirs, 1});
  return unpack<Summary>(theirs.array);
}

/// Recursive doubling needs a power of two of participants. To get there, the lowest ranks pair up,
/// and the even rank of a pair acts for both.
Summary recursive_doubling(Link& link, Summary summary) {
  const int rank = link.rank();
  const auto participants = static_cast<int>(std::bit_floor(static_cast<unsigned>(link.size())));
  const int pairs = link.size() - participants;
  const bool paired = rank < 2 * pairs;
  if (paired && rank % 2 == 1) {
    send(link, rank - 1, summary);
    return receive(link, rank - 1);
  }

  if (paired) summary = merge(summary, receive(link, rank + 1));
  const int own = paired ? rank / 2 : rank - pairs;
  for (int distance = 1; distance < participants; distance *= 2) {
    const int partner = own ^ distance;
    const int peer = partner < pairs ? 2 * partner : partner + pairs;
    const Summary theirs = receive(link, peer, std::array{Message{peer, pack(summary)}});
    summary = own < partner ? merge(summary, theirs) : merge(theirs, summary);
  }
  if (paired) send(link, rank + 1, summary);
  return summary;
}

const char* name_of(ReduceOp op) {
  constexpr std::array names{"sum", "mean", "min", "max"};
  return names.at(static_cast<std::size_t>(op));
}

std::string shape_text(const Shape& shape) {
  std::vector<std::string> lengths;
  for (const std::int64_t length : shape) {
    lengths.push_back(length == Call::any_length ? "*" : std::to_string(length));
  }
  return fmt::format("[{}]", fmt::join(lengths, ", "));
}

}  // namespace

Agreement handshake(Link& link, HostTransport& host, const CallDescriptor& own) {
  const std::span<const CallDescriptor> local = host.exchange_descriptors(own);
  const bool is_one_node = std::ssize(local) == link.size();
  if (own.settled_count && !is_one_node) return {local, own.weight, *own.settled_count};
  const auto [first, mismatch, count, gpu_segments, gpus] =
      is_one_node ? summarize(local) : recursive_doubling(link, summary_of(link.rank(), own));
  if (mismatch) {
    link.break_and_throw(fmt::format(
        "the ranks disagree: {} called {}, but {} called {}{}", link.name_of(first.rank),
        to_string(first.call), link.name_of(mismatch->rank), to_string(mismatch->call),
        first.call.thread != mismatch->call.thread ? advice_on_threads : ""));
  }
  Agreement agreement{local, own.weight, count};
  if (own.gpu && gpu_segments) agreement.gpus = {*own.gpu, gpus};
  return agreement;
}

CallDescriptor describe(const Call& call, Device device) {
  CallDescriptor descriptor{call};
  if (device.kind() == Device::Kind::cuda) descriptor.gpu = device.index();
  return descriptor;
}

Call call_on(Call::Kind kind, const Array& array, std::optional<ReduceOp> op) {
  if (!array.defined()) fail("{}: the array is undefined", name_of(kind));
  if (op == ReduceOp::mean && !is_floating(array.dtype())) {
    fail("{}: a mean needs floating-point values, not {}", name_of(kind), array.dtype());
  }
  return {.kind = kind, .op = op, .dtype = array.dtype(), .shape = array.shape()};
}

const char* name_of(Call::Kind kind) {
  constexpr std::array names{"all_reduce",
                             "broadcast",
                             "reduce",
                             "all_gather",
                             "gather",
                             "scatter",
                             "reduce_scatter",
                             "all_to_all",
                             "barrier",
                             "split",
                             "duplicate",
                             "start",
                             "allocate_shared",
                             "Sharded::step",
                             "Sharded::state_dict",
                             "all_gather of sharded weights",
                             "reduce_scatter of gradients"};
  return names.at(static_cast<std::size_t>(kind));
}

std::string to_string(const Call& call) {
  std::vector<std::string> arguments;
  if (call.dtype) arguments.push_back(fmt::format("{} {}", *call.dtype, shape_text(call.shape)));
  if (call.op) arguments.emplace_back(name_of(*call.op));
  if (call.root) arguments.push_back(fmt::format("root {}", *call.root));
  if (call.dim) arguments.push_back(fmt::format("dim {}", *call.dim));
  if (call.layout) arguments.push_back(fmt::format("layout {:016x}", *call.layout));
  return fmt::format("{}({}) as collective {}", name_of(call.kind), fmt::join(arguments, ", "),
                     call.sequence);
}

}  // namespace lockstep::detail
