#include <array>
#include <bit>
#include <optional>

#include <lockstep/base/fail.h>
#include <lockstep/base/hash.h>
#include <lockstep/comm/core/handshake.h>

namespace lockstep::detail {
namespace {

constexpr const char* advice_on_threads =
    ", from another thread. Give each thread a duplicate() of its own, or set "
    "LOCKSTEP_CHECK_THREADS=0 if the calls have one order whichever thread makes them";

struct Caller {
  int rank = 0;
  Call call;
};

/// What a run of consecutive ranks said.
struct Summary {
  Caller first;
  std::optional<Caller> mismatch;  ///< The lowest rank whose call is not that of the first.
  double count = 0;
  std::optional<std::uint64_t> on_gpu;  ///< That of the cards, if all have a GPU and agree.
  std::uint64_t gpus = 0;
};

Summary tally_of(int rank, const CallDescriptor& card) {
  Summary tally{.first = {rank, card.call}, .count = card.weight.count};
  if (card.gpu) {
    tally.on_gpu = card.on_gpu;
    tally.gpus = digest_with(digest_with(0, rank), *card.gpu);
  }
  return tally;
}

Summary merge(Summary lower, const Summary& upper) {
  if (!lower.mismatch) {
    lower.mismatch = upper.first.call == lower.first.call ? upper.mismatch : upper.first;
  }
  lower.count += upper.count;
  if (lower.on_gpu != upper.on_gpu) lower.on_gpu.reset();
  lower.gpus += upper.gpus;
  return lower;
}

void send(Link& link, int peer, const Summary& tally) {
  link.exchange(std::array{Message{peer, pack(tally)}}, {});
}

Summary receive(Link& link, int peer) {
  const Message theirs{peer, pack(Summary{})};
  link.exchange({}, {&theirs, 1});
  return unpack<Summary>(theirs.array);
}

Summary trade(Link& link, int peer, const Summary& tally) {
  const Message theirs{peer, pack(Summary{})};
  link.exchange(std::array{Message{peer, pack(tally)}}, {&theirs, 1});
  return unpack<Summary>(theirs.array);
}

/// Recursive doubling, which needs a power of two of players. The lowest ranks pair up to make it
/// so, and the even rank of a pair plays for both.
Summary tally_over_network(Link& link, Summary tally) {
  const int rank = link.rank();
  const auto players = static_cast<int>(std::bit_floor(static_cast<unsigned>(link.size())));
  const int pairs = link.size() - players;
  const bool paired = rank < 2 * pairs;
  if (paired && rank % 2 == 1) {
    send(link, rank - 1, tally);
    return receive(link, rank - 1);
  }

  if (paired) tally = merge(tally, receive(link, rank + 1));
  const int player = paired ? rank / 2 : rank - pairs;
  for (int distance = 1; distance < players; distance *= 2) {
    const int partner = player ^ distance;
    const Summary theirs = trade(link, partner < pairs ? 2 * partner : partner + pairs, tally);
    tally = player < partner ? merge(tally, theirs) : merge(theirs, tally);
  }
  if (paired) send(link, rank + 1, tally);
  return tally;
}

Summary tally_cards(std::span<const CallDescriptor> cards) {
  Summary tally = tally_of(0, cards.front());
  for (int rank = 1; rank < std::ssize(cards); ++rank) {
    tally = merge(tally, tally_of(rank, cards[rank]));
  }
  return tally;
}

}  // namespace

Agreement handshake(Link& link, NodeGroup& node, const CallDescriptor& card) {
  const std::span<const CallDescriptor> neighbours = node.exchange_descriptors(card);
  if (card.settled_count && node.node_count() > 1) return {neighbours, *card.settled_count};
  const Summary tally = node.node_count() == 1
                            ? tally_cards(neighbours)
                            : tally_over_network(link, tally_of(link.rank(), card));
  if (tally.mismatch) {
    const bool threads_differ = tally.first.call.thread != tally.mismatch->call.thread;
    link.break_and_throw(fmt::format(
        "the ranks disagree: {} called {}, but {} called {}{}", link.name_of(tally.first.rank),
        to_string(tally.first.call), link.name_of(tally.mismatch->rank),
        to_string(tally.mismatch->call), threads_differ ? advice_on_threads : ""));
  }
  Agreement agreement{neighbours, tally.count};
  if (card.gpu && tally.on_gpu) agreement.gpus = {*card.gpu, tally.gpus};
  return agreement;
}

}  // namespace lockstep::detail
