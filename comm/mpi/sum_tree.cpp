// Branches are residues. Under a root of k branches, branch j has the nodes j, j + k, j + 2k and so
// on, and it is divided in the same way. Neighbours in a branch are thus near each other in the
// branch above, and a member's new share lies within its old one, or nearly so.

#include <algorithm>
#include <cmath>

#include <lockstep/array/core/geometry.h>
#include <lockstep/comm/mpi/sum_tree.h>

namespace lockstep::detail {
namespace {

/// Unlike even_part(), it puts the cuts of 3 shares among those of 6.
IndexRange share_of(std::int64_t length, std::int64_t members, std::int64_t place) {
  return {length * place / members, length * (place + 1) / members};
}

/// How many branches to divide `members` into, with `levels` to go. Few leave the lowest branches
/// large, and so alike in size. One that divides evenly is better still: no share then moves.
int fan_for(int members, int levels, int fan_in) {
  int fewest = 2;
  while (std::pow(fewest, levels) < members) ++fewest;
  for (int fan = fewest; fan <= fan_in; ++fan) {
    if (members % fan == 0) return fan;
  }
  return fewest;
}

}  // namespace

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
    // Each starts with the next node up, so that they do not all crowd the same receiver.
    std::ranges::rotate(level.sent, std::ranges::upper_bound(level.sent, node, {}, &Share::node));
    levels.push_back(std::move(level));
    stride *= fan;
  }
  std::ranges::reverse(levels);
  return levels;
}

IndexRange SumTree::share_at_root(int node, std::int64_t length) const {
  return share_of(length, nodes_, node);
}

}  // namespace lockstep::detail
