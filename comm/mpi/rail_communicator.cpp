#include <array>
#include <deque>
#include <vector>

#include <lockstep/array/core/geometry.h>
#include <lockstep/comm/mpi/link.h>
#include <lockstep/comm/mpi/rail_communicator.h>

namespace lockstep::detail {
namespace {

constexpr std::size_t shortest_for_mpi = 32 << 10;

}  // namespace

RailCommunicator::RailCommunicator(MpiLink& link, std::span<const int> rail)
    : link_(link), communicator_(link, rail) {}

bool RailCommunicator::suits(const RailSlice& slice) {
  const auto [dtype, op, divisor] = slice.formula;
  return (dtype == Dtype::float32 || dtype == Dtype::float64) &&
         (op == ReduceOp::sum || op == ReduceOp::mean) && !slice.travels_as &&
         slice.values.nbytes() >= shortest_for_mpi;
}

// The calls do not block, so that a wait can be aborted. Several messages are in flight, since
// MPI's nonblocking algorithms seldom keep a link busy in both directions.
void RailCommunicator::all_reduce(const RailSlice& slice) {
  const auto chunk_bytes = static_cast<std::int64_t>(link_.message_bytes());
  const std::int64_t length = slice.values.numel();
  const std::int64_t step =
      divide_up(length, divide_up(static_cast<std::int64_t>(slice.values.nbytes()), chunk_bytes));
  Transfers transfers(link_);
  std::deque<std::pair<IndexRange, Array>> in_flight;
  for (std::int64_t begin = 0; begin < length || !in_flight.empty();) {
    if (begin < length && std::ssize(in_flight) < messages_ahead) {
      const IndexRange part{begin, std::min(begin + step, length)};
      if (slice.before_sending) slice.before_sending(part);
      in_flight.emplace_back(part, Array::empty({part.length()}, slice.values.dtype()));
      transfers.sum(slice.values.slice(0, part.begin, part.end), in_flight.back().second,
                    communicator_.handle());
      begin = part.end;
      continue;
    }
    link_.wait_until([&] { return transfers.done(transfers.started() - in_flight.size() + 1); });
    const auto& [part, sums] = in_flight.front();
    combine(std::array{Term{sums.data<std::byte>()}},
            std::array{slice.values.slice(0, part.begin, part.end).data<std::byte>()},
            part.length(), slice.formula);
    if (slice.on_arrival) slice.on_arrival(part);
    in_flight.pop_front();
  }
}

}  // namespace lockstep::detail
