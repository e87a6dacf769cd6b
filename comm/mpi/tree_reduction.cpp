// A pipelined reduce-scatter and all-gather between nodes: recursive halving and doubling
// (Rabenseifner's algorithm), generalised to a radix of up to 8 and to any number of nodes.
//
// The nodes are the leaves of a tree. The members of a branch hold its sum between them, each an
// equal share. Going up a level, a few branches join, and their members exchange and add values
// until each holds its smaller share of the joint sum. Coming down, they exchange the finished
// shares. So a node sends its array about twice, to few peers.
//
// Every element is added in the order of the tree, whichever node does it. Its bits therefore do
// not depend on the array's length, or on its place in the array. Only bytes move on the way down,
// so all nodes end with the same bits.
//
// Arrays are cut into chunks that follow each other through the levels, so the link is busy in both
// directions while other chunks are being added.

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <utility>

#include <lockstep/array/core/access.h>
#include <lockstep/array/core/geometry.h>
#include <lockstep/comm/mpi/compression.h>
#include <lockstep/comm/mpi/link.h>
#include <lockstep/comm/mpi/tree_reduction.h>
#include <lockstep/comm/shm/node_group.h>

namespace lockstep::detail {
namespace {

/// A member's share. Unlike in even_part(), the cuts between 3 shares are among those between 6, so
/// shares nest from one level to the next.
IndexRange share_of(std::int64_t length, std::int64_t members, std::int64_t place) {
  return {length * place / members, length * (place + 1) / members};
}

/// How many branches to divide `members` into, with `levels` to go. A small number leaves the
/// lowest branches large, and so alike in size. A divisor of `members` is better still, as shares
/// then nest.
int fan_for(int members, int levels, int fan_in) {
  int fewest = 2;
  while (std::pow(fewest, levels) < members) ++fewest;
  for (int fan = fewest; fan <= fan_in; ++fan) {
    if (members % fan == 0) return fan;
  }
  return fewest;
}

/// Values travel one by one as they are, or compressed in blocks. Either is a unit, and the tree
/// deals in whole units.
struct WireFormat {
  std::int64_t unit_length() const { return compressed ? compression_block_length : 1; }
  std::size_t unit_bytes() const {
    return compressed ? compressed_block_bytes(*compressed) : size_of(dtype);
  }

  Dtype dtype;
  std::optional<Dtype> compressed;  ///< Only float32 is compressed.
};

WireFormat format_of(const RailSlice& slice) { return {slice.values.dtype(), slice.travels_as}; }

/// A run of values on its way up the tree and down again. It does the arithmetic, and returns the
/// messages that must move in between. Their peers are nodes, not ranks.
class Chunk {
 public:
  /// The values are reduced in place.
  Chunk(const RailSlice& slice, IndexRange part, int node, std::span<const SumTree::Level> route)
      : values_(slice.values.slice(0, part.begin, part.end)),
        format_(format_of(slice)),
        formula_(slice.formula),
        node_(node),
        route_(route) {
    packed_ = format_.compressed
                  ? buffer_for({0, divide_up(values_.numel(), format_.unit_length())})
                  : Array::wrap(values_.data(), {static_cast<std::int64_t>(values_.nbytes())},
                                Dtype::uint8, ArrayAccess::storage(values_));
  }

  /// The messages of one level of the reduce-scatter. Call add_terms() when they have arrived.
  MessageBatch exchange_terms(std::size_t level) {
    const auto& [kept, sent, terms, own_branch] = route_[level];
    MessageBatch batch;
    for (const auto& [node, part] : sent) {
      pack(part);
      batch.sends.push_back({node, bytes_in(packed_, part)});
    }
    terms_.clear();
    for (std::size_t branch = 0; branch < terms.size(); ++branch) {
      // This node holds most of its own branch's term. Any rest arrives in place beside that.
      const Array& term =
          terms_.emplace_back(branch == own_branch ? bytes_in(packed_, kept) : buffer_for(kept));
      for (const auto& [node, part] : terms[branch]) {
        if (node != node_) batch.receives.push_back({node, bytes_in(term, part, kept.begin)});
      }
    }
    return batch;
  }

  void add_terms(std::size_t level) {
    const auto& [kept, sent, holders, own_branch] = route_[level];
    if (kept.length() == 0) return;
    const Array sum = values_in(kept);
    std::vector<Array> arrived = std::exchange(terms_, {});
    if (format_.compressed) {
      for (const auto& [node, part] : holders[own_branch]) {
        if (node != node_) unpack(bytes_in(packed_, part), values_in(part));
      }
      for (std::size_t branch = 0; branch < arrived.size(); ++branch) {
        const Array wide = branch == own_branch ? sum : Array::empty(sum.shape());
        if (branch != own_branch) unpack(arrived[branch], wide);
        arrived[branch] = wide;
      }
    }

    std::vector<Term> terms;
    terms.reserve(arrived.size());
    for (const Array& term : arrived) terms.push_back({term.data<std::byte>()});
    const bool is_root = level + 1 == route_.size();
    combine(terms, std::array{sum.data<std::byte>()}, sum.numel(),
            {formula_.dtype, formula_.op, is_root ? formula_.divisor : 1});
    if (is_root) pack(kept);
  }

  /// The messages of one level of the all-gather.
  MessageBatch exchange_sums(std::size_t level) const {
    const auto& [kept, sent, terms, own_branch] = route_[level];
    MessageBatch batch;
    for (std::size_t turn = 0; turn < terms.size(); ++turn) {
      for (const auto& [node, part] : terms[(own_branch + turn) % terms.size()]) {
        if (node != node_) batch.sends.push_back({node, bytes_in(packed_, part)});
      }
    }
    for (const auto& [node, part] : sent) batch.receives.push_back({node, bytes_in(packed_, part)});
    return batch;
  }

  void unpack_sums() const {
    if (format_.compressed) unpack(packed_, values_);
  }

 private:
  Array values_in(IndexRange units) const {
    const std::int64_t unit = format_.unit_length();
    return values_.slice(0, units.begin * unit, std::min(units.end * unit, values_.numel()));
  }

  Array bytes_in(const Array& bytes, IndexRange units, std::int64_t first_unit = 0) const {
    const auto unit = static_cast<std::int64_t>(format_.unit_bytes());
    return bytes.slice(0, (units.begin - first_unit) * unit, (units.end - first_unit) * unit);
  }

  Array buffer_for(IndexRange units) const {
    return Array::empty({units.length() * static_cast<std::int64_t>(format_.unit_bytes())},
                        Dtype::uint8);
  }

  void pack(IndexRange units) const {
    if (!format_.compressed) return;
    const Array values = values_in(units);
    compress(*format_.compressed, values.data<float>(), values.numel(),
             bytes_in(packed_, units).data<std::byte>());
  }

  void unpack(const Array& bytes, const Array& values) const {
    decompress(format_.compressed.value(), bytes.data<std::byte>(), values.numel(),
               values.data<float>());
  }

  Array values_;
  WireFormat format_;
  Formula formula_;
  int node_;
  std::span<const SumTree::Level> route_;
  Array packed_;  ///< All the units, as bytes. Unless compressed, the values themselves.
  std::vector<Array> terms_;  ///< Each branch's term of the current level, as bytes.
};

/// Chunks are of one length, since under TCP's BBR a short message behind a full one can stall.
std::vector<IndexRange> cut_into_chunks(const Link& link, const NodeGroup& node,
                                        std::int64_t length, WireFormat format) {
  if (length == 0) return {};
  const int nodes = node.node_count();
  const auto units = static_cast<std::int64_t>(link.message_bytes() / format.unit_bytes());
  const std::int64_t longest_share =
      std::max<std::int64_t>(units * SumTree(nodes, link.options().fan_in).first_cut() / nodes, 1);
  const std::int64_t shares = divide_up(divide_up(length, format.unit_length()), nodes);
  const std::int64_t step =
      divide_up(shares, divide_up(shares, longest_share)) * nodes * format.unit_length();
  std::vector<IndexRange> chunks;
  for (std::int64_t begin = 0; begin < length; begin += step) {
    chunks.push_back({begin, std::min(begin + step, length)});
  }
  return chunks;
}

class Pipeline {
 public:
  Pipeline(MpiLink& link, const NodeGroup& node)
      : link_(link),
        node_(node),
        tree_(node.node_count(), link.options().fan_in),
        transfers_(link) {
    if (node.index() < node.rail_count()) rail_ = node.rail(node.index());
  }

  int height() const { return tree_.height(); }

  /// Takes every chunk through `stages` exchanges: up the tree, and then down it.
  ///
  /// Messages between two ranks pair up in the order in which they were started, so all nodes keep
  /// to one schedule: in each tick a new chunk enters, and each chunk moves on a stage every `lag`
  /// ticks.
  void run(std::span<const RailSlice> slices, int stages) {
    std::vector<Entry> entries;
    for (const RailSlice& slice : slices) {
      for (const IndexRange part : cut(slice.values.numel(), format_of(slice))) {
        entries.push_back({&slice, part});
      }
    }
    const std::int64_t lag = std::max(messages_ahead / tree_.first_cut(), 2);
    for (std::int64_t tick = 0; tick < std::ssize(entries) + (lag * stages); ++tick) {
      for (int stage = 0; stage <= stages; ++stage) {
        const std::int64_t index = tick - (lag * stage);
        if (index >= 0 && index < std::ssize(entries)) advance(entries[index], stage, stages);
      }
    }
  }

  void deliver(const Array& own_slice, std::int64_t length, std::span<const IndexRange> wanted,
               const Array& result) {
    const auto part_of = [](const Array& array, std::int64_t first, IndexRange part) {
      return array.slice(0, part.begin - first, part.end - first);
    };
    const IndexRange own_wanted = wanted[link_.rank()];
    const auto deliver_share = [&](int holder, IndexRange slice, IndexRange share) {
      const bool holds = holder == link_.rank();
      if (const IndexRange part = overlap(share, own_wanted); part.length() > 0) {
        const Array place = part_of(result, own_wanted.begin, part);
        holds ? place.copy_(part_of(own_slice, slice.begin, part)) : receive(holder, place);
      }
      for (int rank = 0; holds && rank < link_.size(); ++rank) {
        const IndexRange part = overlap(share, wanted[rank]);
        if (rank != holder && part.length() > 0) send(rank, part_of(own_slice, slice.begin, part));
      }
    };

    for (std::size_t index = 0; index < node_.rail_count(); ++index) {
      const IndexRange slice = even_part(length, node_.rail_count(), index);
      for (const IndexRange chunk : cut(slice.length(), {result.dtype()})) {
        for (int node = 0; node < node_.node_count(); ++node) {
          const IndexRange share =
              within(chunk, share_of(chunk.length(), node_.node_count(), node));
          deliver_share(node_.rail(index)[node], slice, within(slice, share));
        }
      }
    }
    link_.wait_until([&] { return transfers_.done(); });
  }

 private:
  struct Entry {
    const RailSlice* slice;
    IndexRange part;
    std::optional<Chunk> chunk;  ///< It exists only while it is in the pipeline.
    std::size_t transfers = 0;   ///< How many transfers must have ended before its next stage.
  };

  std::vector<IndexRange> cut(std::int64_t length, WireFormat format) const {
    return cut_into_chunks(link_, node_, length, format);
  }

  void admit(Entry& entry) {
    const RailSlice& slice = *entry.slice;
    if (slice.before_sending) slice.before_sending(entry.part);
    const std::int64_t units = divide_up(entry.part.length(), format_of(slice).unit_length());
    std::vector<SumTree::Level>& route = routes_[units];
    if (route.empty()) route = tree_.route(node_.node_index(), units);
    entry.chunk.emplace(slice, entry.part, node_.node_index(), route);
  }

  /// Ends the chunk's previous exchange, if any, and starts its next, if any.
  void advance(Entry& entry, int stage, int stages) {
    if (stage == 0) admit(entry);
    link_.wait_until([&] { return transfers_.done(entry.transfers); });
    Chunk& chunk = entry.chunk.value();
    if (stage > 0 && stage <= height()) chunk.add_terms(stage - 1);
    if (stage == stages) {
      chunk.unpack_sums();
      if (entry.slice->on_arrival) entry.slice->on_arrival(entry.part);
      entry.chunk.reset();
      return;
    }
    const MessageBatch batch = stage < height() ? chunk.exchange_terms(stage)
                                                : chunk.exchange_sums((2 * height()) - 1 - stage);
    for (const auto& [node, bytes] : batch.receives) receive(rail_[node], bytes);
    for (const auto& [node, bytes] : batch.sends) send(rail_[node], bytes);
    entry.transfers = transfers_.started();
  }

  void send(int rank, const Array& array) { transfers_.send(rank, array, 0, array.nbytes()); }
  void receive(int rank, const Array& array) { transfers_.receive(rank, array, 0, array.nbytes()); }

  Link& link_;
  const NodeGroup& node_;
  SumTree tree_;
  std::span<const int> rail_;                                   ///< This rank's peer on each node.
  std::map<std::int64_t, std::vector<SumTree::Level>> routes_;  ///< By the units in a chunk.
  Transfers transfers_;
};

}  // namespace

void tree_all_reduce(MpiLink& link, const NodeGroup& node, std::span<const RailSlice> slices) {
  Pipeline pipeline(link, node);
  pipeline.run(slices, 2 * pipeline.height());
}

void tree_reduce_scatter(MpiLink& link, const NodeGroup& node, const RailSlice& slice) {
  Pipeline pipeline(link, node);
  pipeline.run({&slice, 1}, pipeline.height());
}

std::vector<IndexRange> chunks_of(const MpiLink& link, const NodeGroup& node, std::int64_t length,
                                  Dtype dtype) {
  return cut_into_chunks(link, node, length, {dtype});
}

void deliver_shares(MpiLink& link, const NodeGroup& node, const Array& own_slice,
                    std::int64_t length, std::span<const IndexRange> wanted, const Array& result) {
  Pipeline(link, node).deliver(own_slice, length, wanted, result);
}

SumTree::SumTree(int nodes, int fan_in) : nodes_(nodes) {
  int levels = 0;
  while (std::pow(fan_in, levels) < nodes) ++levels;
  for (int members = nodes; members > 1; --levels) {
    fans_.push_back(fan_for(members, levels, fan_in));
    members = static_cast<int>(divide_up(members, fans_.back()));
  }
}

int SumTree::first_cut() const {
  int members = nodes_;
  for (int level = 0; level + 1 < height(); ++level) members /= fans_[level];
  return std::max(members, 1);
}

// Nodes are dealt to branches in turn: under a root of k branches, branch j has the nodes j, j + k,
// j + 2k and so on, and is divided in the same way. Nodes that are adjacent in a branch are thus
// close in the branch above, and a member's new share lies within its old one, or nearly so.
std::vector<SumTree::Level> SumTree::route(int node, std::int64_t length) const {
  std::vector<Level> levels;
  int stride = 1;
  for (const int fan : fans_) {
    const int first = node % stride;
    const int own = node / stride;
    const auto members = static_cast<int>(divide_up(nodes_ - first, stride));
    const auto held_by = [&](int place) {
      return share_of(length, divide_up(members - (place % fan), fan), place / fan);
    };

    Level level{.kept = share_of(length, members, own),
                .own_branch = static_cast<std::size_t>(own % fan)};
    level.terms.resize(std::min(fan, members));
    for (int place = 0; place < members; ++place) {
      const int member = first + (place * stride);
      const IndexRange theirs = overlap(held_by(place), level.kept);
      const IndexRange ours = overlap(held_by(own), share_of(length, members, place));
      if (theirs.length() > 0) level.terms[place % fan].push_back({member, theirs});
      if (ours.length() > 0 && place != own) level.sent.push_back({member, ours});
    }
    // Each node starts with the next node up, so that they do not all crowd the same receiver.
    std::ranges::rotate(level.sent, std::ranges::upper_bound(level.sent, node, {}, &Share::node));
    levels.push_back(std::move(level));
    stride *= fan;
  }
  std::ranges::reverse(levels);
  return levels;
}

}  // namespace lockstep::detail
