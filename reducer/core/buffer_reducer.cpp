#include <algorithm>
#include <array>
#include <limits>
#include <map>
#include <utility>

#include <lockstep/array/backend/compute.h>
#include <lockstep/array/core/access.h>
#include <lockstep/reducer/core/buffer_reducer.h>

namespace lockstep::detail {
namespace {

/// How many steps a buffer goes on travelling after its last change.
constexpr int memory_steps = 8;

}  // namespace

ReduceOp op_for(BufferOp sync) {
  if (sync == BufferOp::min) return ReduceOp::min;
  return sync == BufferOp::max ? ReduceOp::max : ReduceOp::sum;
}

Array identity_of(ReduceOp op, Dtype dtype) {
  if (op == ReduceOp::sum) return Array::full({}, -0.0, dtype);
  const bool is_min = op == ReduceOp::min;
  constexpr double infinity = std::numeric_limits<double>::infinity();
  if (is_floating(dtype)) return Array::full({}, is_min ? infinity : -infinity, dtype);
  return Array::from_vector<std::int64_t>({is_min ? INT64_MAX : INT64_MIN}, {});
}

Dtype packed_dtype(const Array& buffer) {
  return is_floating(buffer.dtype()) ? Dtype::float64 : Dtype::int64;
}

std::string describe_sync(std::optional<BufferOp> sync) {
  constexpr std::array words{"", ", by min", ", by max", ", by rank_zero"};
  return words.at(static_cast<std::size_t>(sync.value_or(BufferOp::mean)));
}

BufferReducer::BufferReducer(const std::vector<ReplicatedBuffer>& buffers, const Group& group)
    : rank_(group.rank()), is_alone_(group.size() == 1) {
  for (const auto& [values, sync] : buffers) {
    if (sync) buffers_.push_back({values, *sync, values.version()});
  }
}

void BufferReducer::write_changes(Ledger& ledger) const {
  if (is_alone_) return;
  for (std::size_t index = 0; index < size(); ++index) {
    ledger.set_buffer_changed(index, buffers_[index].values.version() != buffers_[index].version);
  }
}

/// Buffers that are reduced alike lie end to end in one segment.
std::vector<Segment> BufferReducer::pack(const std::vector<std::size_t>& chosen, bool has_say,
                                         PackedBuffers& packed) const {
  std::map<std::pair<BufferOp, Dtype>, std::vector<std::size_t>> kinds;
  for (const std::size_t index : chosen) {
    kinds[{buffers_[index].sync, packed_dtype(buffers_[index].values)}].push_back(index);
  }
  std::vector<Segment> segments;
  for (const auto& [kind, members] : kinds) {
    const auto [sync, dtype] = kind;
    const bool contributes = sync == BufferOp::rank_zero ? rank_ == 0 : has_say;
    std::int64_t length = 1;  // The first element counts the terms.
    for (const std::size_t index : members) length += buffers_[index].values.numel();
    const Array flat = Array::empty({length}, dtype, buffers_[members[0]].values.device());
    const Array terms = flat.select(0, 0);
    if (contributes) {
      terms.fill_(1);
    } else {
      flat.copy_(identity_of(op_for(sync), dtype));
    }
    std::int64_t start = 1;
    for (const std::size_t index : members) {
      const Array& values = buffers_[index].values;
      packed[index] = {flat.slice(0, start, start + values.numel()).reshape(values.shape()), terms};
      if (contributes) packed[index].values.copy_(values);
      start += values.numel();
    }
    segments.push_back({flat, op_for(sync)});
  }
  return segments;
}

std::vector<Segment> BufferReducer::pack_expected(bool has_samples, PackedBuffers& packed) const {
  std::vector<std::size_t> chosen;
  for (std::size_t index = 0; index < size(); ++index) {
    if (buffers_[index].steps_expected > 0) chosen.push_back(index);
  }
  return pack(chosen, has_samples, packed);
}

std::vector<Segment> BufferReducer::pack_unexpected(const Ledger& ledger, bool has_samples,
                                                    bool any_rank_has_samples,
                                                    PackedBuffers& packed) const {
  std::vector<std::size_t> chosen;
  for (std::size_t index = 0; index < size(); ++index) {
    const bool has_result = buffers_[index].steps_expected > 0 && any_rank_has_samples;
    if (ledger.buffer_changed(index) && !has_result) chosen.push_back(index);
  }
  return pack(chosen, has_samples || !any_rank_has_samples, packed);
}

void BufferReducer::unpack(const Ledger& ledger, const PackedBuffers& packed) {
  for (std::size_t index = 0; index < size(); ++index) {
    Buffer& buffer = buffers_[index];
    if (ledger.buffer_changed(index)) {
      const auto& [result, terms] = packed.at(index);
      if (buffer.sync == BufferOp::mean) map_into("Reducer", result, functor::Div{}, result, terms);
      preserve_for_graph(buffer.values);  // A second backward needs what its forward pass saw.
      buffer.values.copy_(result);
      buffer.steps_expected = memory_steps;
    } else if (buffer.steps_expected > 0) {
      --buffer.steps_expected;
    }
  }
  // Only now, since buffers may be views of one array, and so share a version.
  for (Buffer& buffer : buffers_) buffer.version = buffer.values.version();
}

std::vector<std::int64_t> BufferReducer::expectations() const {
  std::vector<std::int64_t> steps(size());
  std::ranges::transform(buffers_, steps.begin(), &Buffer::steps_expected);
  return steps;
}

void BufferReducer::restore(const std::vector<std::int64_t>& expectations) {
  for (std::size_t index = 0; index < size(); ++index) {
    buffers_[index].steps_expected = std::max<std::int64_t>(expectations[index], 0);
    buffers_[index].version = buffers_[index].values.version();
  }
}

}  // namespace lockstep::detail
