#include <algorithm>

#include <lockstep/array/core/geometry.h>
#include <lockstep/comm/mpi/tree_reduction.h>

namespace lockstep::detail {
namespace {

/// Just under Open MPI's eager limit on TCP. A longer message first asks for leave to be sent, and
/// the answer queues behind the data that is coming the other way.
constexpr std::size_t longest_message = 63 << 10;
/// About how many messages each step keeps on their way.
constexpr int messages_ahead = 16;

Packing packing_of(const Lane& lane) { return {lane.values.dtype(), lane.travels_as}; }

}  // namespace

NetworkReduction::NetworkReduction(GroupState& group)
    : link_(group.link),
      node_(group.node),
      tree_(node_.node_count(), group.options.fan_in),
      message_bytes_(std::min(longest_message, group.options.chunk_bytes)),
      transfers_(*link_.network()) {
  if (node_.index() >= node_.lane_count()) return;
  ranks_ = node_.lane(node_.index());
  own_node_ = static_cast<int>(std::ranges::find(ranks_, link_.rank()) - ranks_.begin());
}

/// Evenly: a short message behind a full one can stall for a long time under TCP's BBR.
std::vector<IndexRange> NetworkReduction::cut(std::int64_t length, Packing packing) const {
  if (length == 0) return {};
  const auto units = static_cast<std::int64_t>(message_bytes_ / packing.unit_bytes());
  const std::int64_t longest = std::max<std::int64_t>(units, 1) * tree_.first_cut();
  const std::int64_t total = divide_up(length, packing.unit_length());
  const std::int64_t step = divide_up(total, divide_up(total, longest)) * packing.unit_length();
  std::vector<IndexRange> pieces;
  for (std::int64_t begin = 0; begin < length; begin += step) {
    pieces.push_back({begin, std::min(begin + step, length)});
  }
  return pieces;
}

// Messages between two ranks pair up in the order in which they were started, so all nodes keep to
// one timetable: in each tick a new piece sets out, and each piece takes a step every `lag` ticks.
void NetworkReduction::run(std::span<const Lane> lanes, int trades) {
  std::vector<Journey> journeys;
  for (const Lane& lane : lanes) {
    for (const IndexRange part : cut(lane.values.numel(), packing_of(lane))) {
      journeys.push_back({&lane, part});
    }
  }
  const std::int64_t lag = std::max(messages_ahead / tree_.first_cut(), 2);
  for (std::int64_t tick = 0; tick < std::ssize(journeys) + (lag * trades); ++tick) {
    for (int step = 0; step <= trades; ++step) {
      const std::int64_t index = tick - (lag * step);
      if (index >= 0 && index < std::ssize(journeys)) advance(journeys[index], step, trades);
    }
  }
}

void NetworkReduction::set_out(Journey& journey) {
  const Lane& lane = *journey.lane;
  if (lane.before_sending) lane.before_sending(journey.part);
  const std::int64_t units = divide_up(journey.part.length(), packing_of(lane).unit_length());
  std::vector<SumTree::Level>& route = routes_[units];
  if (route.empty()) route = tree_.route(own_node_, units);
  journey.piece.emplace(lane.values.slice(0, journey.part.begin, journey.part.end),
                        packing_of(lane), lane.formula, own_node_, route);
}

/// Ends the piece's previous trade, if any, and starts its next, if any.
void NetworkReduction::advance(Journey& journey, int step, int trades) {
  if (step == 0) set_out(journey);
  link_.wait_until([&] { return transfers_.done(journey.transfers); });
  Piece& piece = journey.piece.value();
  const int height = tree_.height();
  if (step > 0 && step <= height) piece.add_terms(step - 1);
  if (step == trades) {
    piece.unpack_sums();
    if (journey.lane->on_arrival) journey.lane->on_arrival(journey.part);
    journey.piece.reset();
    return;
  }
  const Piece::Trade trade =
      step < height ? piece.trade_terms(step) : piece.trade_sums((2 * height) - 1 - step);
  for (const auto& [node, bytes] : trade.receives) receive(ranks_[node], bytes);
  for (const auto& [node, bytes] : trade.sends) send(ranks_[node], bytes);
  journey.transfers = transfers_.started();
}

void NetworkReduction::deliver(const Array& own_lane, std::int64_t length,
                               std::span<const IndexRange> wanted, const Array& result) {
  const auto part_of = [](const Array& array, std::int64_t first, IndexRange part) {
    return array.slice(0, part.begin - first, part.end - first);
  };
  const IndexRange own_wish = wanted[link_.rank()];
  const auto deliver_share = [&](int holder, IndexRange lane, IndexRange share) {
    const bool holds = holder == link_.rank();
    if (const IndexRange part = overlap(share, own_wish); part.length() > 0) {
      const Array place = part_of(result, own_wish.begin, part);
      holds ? place.copy_(part_of(own_lane, lane.begin, part)) : receive(holder, place);
    }
    for (int rank = 0; holds && rank < link_.size(); ++rank) {
      const IndexRange part = overlap(share, wanted[rank]);
      if (rank != holder && part.length() > 0) send(rank, part_of(own_lane, lane.begin, part));
    }
  };

  for (std::size_t index = 0; index < node_.lane_count(); ++index) {
    const IndexRange lane = even_part(length, node_.lane_count(), index);
    for (const IndexRange piece : cut(lane.length(), {result.dtype()})) {
      for (int node = 0; node < node_.node_count(); ++node) {
        const IndexRange share = within(piece, tree_.share_at_root(node, piece.length()));
        deliver_share(node_.lane(index)[node], lane, within(lane, share));
      }
    }
  }
  link_.wait_until([&] { return transfers_.done(); });
}

void NetworkReduction::send(int rank, const Array& array) {
  transfers_.send(link_.channel().members[rank], array, 0, array.nbytes());
}

void NetworkReduction::receive(int rank, const Array& array) {
  const Channel& channel = link_.channel();
  transfers_.receive(channel.members[rank].rank, channel.tag, array, 0, array.nbytes());
}

}  // namespace lockstep::detail
