#include <algorithm>
#include <array>

#include <lockstep/base/fail.h>
#include <lockstep/base/hash.h>
#include <lockstep/comm/core/segments.h>
#include <lockstep/reducer/fully_sharded/negotiation.h>

namespace lockstep::detail {
namespace {

using RequestKind = ShardRequest::Kind;

std::vector<std::uint64_t> encoded(const ShardRequest& request) {
  std::vector<std::uint64_t> numbers{static_cast<std::uint64_t>(request.kind), request.changes};
  numbers.insert(numbers.end(), request.keys.begin(), request.keys.end());
  return numbers;
}

bool is_same_everywhere(const Group& group, const std::vector<std::uint64_t>& numbers) {
  std::uint64_t digest = 0;
  for (const std::uint64_t number : numbers) digest = digest_with(digest, number);
  const auto own = static_cast<std::int64_t>(digest >> 1);
  std::array extremes{own, -own};
  group.all_reduce(Array::wrap(extremes.data(), {2}, Dtype::int64), ReduceOp::max);
  return extremes[0] == -extremes[1];
}

/// Each rank's request, or just one if all are the same.
std::vector<ShardRequest> all_requests(const Group& group, const ShardRequest& own) {
  std::vector<std::uint64_t> numbers = encoded(own);
  if (is_same_everywhere(group, numbers)) return {own};
  const auto [joined, sizes] =
      group.all_gather_with_sizes(Array::wrap(numbers.data(), {std::ssize(numbers)}, Dtype::int64));
  std::vector<ShardRequest> requests;
  const auto* next = joined.data<const std::uint64_t>();
  for (const std::int64_t size : sizes) {
    requests.push_back({static_cast<RequestKind>(next[0]), next[1], {next + 2, next + size}});
    next += size;
  }
  return requests;
}

}  // namespace

NegotiatedRound negotiate(const Group& group, const ShardRequest& own) {
  constexpr const char* op = "FullyShardedDataParallel";
  const std::vector<ShardRequest> requests = all_requests(group, own);
  const auto name_of_rank = [&](auto request) {
    return name_in_group(group, static_cast<int>(request - requests.begin()));
  };
  const auto odd = std::ranges::find_if(
      requests, [&](const ShardRequest& other) { return other.changes != requests[0].changes; });
  if (odd != requests.end()) {
    fail<GroupError>(
        "{}: the ranks are out of step: {} has changed its sharded parameters or cleared their "
        "gradients {} times, and {} has {} times. Every rank must take each optimizer step, and "
        "make each change",
        op, name_of_rank(requests.begin()), requests[0].changes, name_of_rank(odd), odd->changes);
  }

  NegotiatedRound round;
  for (const auto& [kind, changes, keys] : requests) {
    (kind == RequestKind::gather ? round.to_gather : round.to_reduce)
        .insert(keys.begin(), keys.end());
    round.has_local_pass = round.has_local_pass || kind == RequestKind::end_of_local_pass;
  }
  const auto joiner = std::ranges::find(requests, RequestKind::join, &ShardRequest::kind);
  const auto ender = std::ranges::find(requests, RequestKind::end_of_backward, &ShardRequest::kind);
  if (joiner != requests.end() && ender != requests.end()) {
    fail<GroupError>(
        "{}: the ranks are out of step: {} has ended a backward, but {} is in join(). A rank whose "
        "loss may reach no parameter must call the wrapper's backward()",
        op, name_of_rank(ender), name_of_rank(joiner));
  }
  return round;
}

}  // namespace lockstep::detail
