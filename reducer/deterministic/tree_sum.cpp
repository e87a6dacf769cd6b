#include <algorithm>
#include <bit>

#include <lockstep/array/backend/compute.h>
#include <lockstep/reducer/deterministic/tree_sum.h>

namespace lockstep::detail {
namespace {

/// The sizes of the largest subtrees that make up a range, in order.
std::vector<int> subtrees_of(ShardRange range) {
  std::vector<int> sizes;
  for (int first = range.begin; first < range.end; first += sizes.back()) {
    const auto fits = static_cast<int>(std::bit_floor(static_cast<unsigned>(range.end - first)));
    sizes.push_back(first == 0 ? fits : std::min(fits, first & -first));
  }
  return sizes;
}

}  // namespace

ShardRange shards_of_rank(int shards, int rank, int ranks) {
  const auto border = [&](std::int64_t before) {
    return static_cast<int>(shards * before / ranks);
  };
  return {border(rank), border(rank + 1)};
}

void TreeSum::merge_last_two() {
  const Subtree right = std::move(open_.back());
  open_.pop_back();
  Subtree& left = open_.back();
  map_into("shards", left.sum, functor::Add{}, left.sum, right.sum);
  left.shards += right.shards;
}

void TreeSum::push(Array sum, int shards) {
  open_.push_back({std::move(sum), shards});
  next_ += shards;
  while (open_.size() > 1 && open_.end()[-2].shards == open_.back().shards &&
         next_ % (2 * open_.back().shards) == 0) {
    merge_last_two();
  }
}

Array TreeSum::total() {
  while (open_.size() > 1) merge_last_two();  // Those whose siblings lie past the last shard.
  return open_[0].sum;
}

Array TreeSum::finish(const Group& group, int shards, double divisor) {
  const auto divided = [&](Array sum) {
    map_into("shards", sum, functor::Div{}, sum, constant_beside(sum, divisor));
    return sum;
  };
  if (group.size() == 1) return divided(total());

  // Each rank gets one slice of every subtree, finishes the tree for it, and shares the result.
  Array outgoing = open_[0].sum;
  const std::int64_t slice = outgoing.numel() / group.size();
  if (open_.size() > 1) {
    outgoing =
        Array::empty({group.size(), std::ssize(open_), slice}, outgoing.dtype(), outgoing.device());
    for (std::int64_t index = 0; index < std::ssize(open_); ++index) {
      outgoing.select(1, index).copy_(open_[index].sum.reshape({group.size(), slice}));
    }
  }
  const Array incoming = group.all_to_all(outgoing.reshape({outgoing.numel()}));
  outgoing = {};
  open_.clear();

  TreeSum own_slice(0);
  std::int64_t start = 0;
  for (int rank = 0; rank < group.size(); ++rank) {
    for (const int size : subtrees_of(shards_of_rank(shards, rank, group.size()))) {
      own_slice.push(incoming.slice(0, start, start + slice), size);
      start += slice;
    }
  }
  return group.all_gather(divided(own_slice.total()));
}

}  // namespace lockstep::detail
