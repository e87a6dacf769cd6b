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

using nn::BufferSync;

/// How many steps a buffer goes on travelling after its last change.
constexpr int memory_steps = 8;

}  // namespace

ReduceOp op_for(BufferSync sync) {
  if (sync == BufferSync::min) return ReduceOp::min;
  return sync == BufferSync::max ? ReduceOp::max : ReduceOp::sum;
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

std::string describe_sync(std::optional<BufferSync> sync) {
  constexpr std::array words{"", ", by min", ", by max", ", by rank_zero"};
  return words.at(static_cast<std::size_t>(sync.value_or(BufferSync::mean)));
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
std::vector<Segment> BufferReducer::pack(const std::vector<Buffer*>& chosen, bool has_say) const {
  std::map<std::pair<BufferSync, Dtype>, std::vector<Buffer*>> kinds;
  for (Buffer* buffer : chosen) {
    kinds[{buffer->sync, packed_dtype(buffer->values)}].push_back(buffer);
  }
  std::vector<Segment> segments;
  for (const auto& [kind, members] : kinds) {
    const auto [sync, dtype] = kind;
    const bool contributes = sync == BufferSync::rank_zero ? rank_ == 0 : has_say;
    std::int64_t length = 1;  // The first element counts the terms.
    for (const Buffer* buffer : members) length += buffer->values.numel();
    const Array flat = Array::empty({length}, dtype, members[0]->values.device());
    const Array terms = flat.select(0, 0);
    if (contributes) {
      terms.fill_(1);
    } else {
      flat.copy_(identity_of(op_for(sync), dtype));
    }
    std::int64_t start = 1;
    for (Buffer* buffer : members) {
      const Array& values = buffer->values;
      buffer->terms = terms;
      buffer->packed = flat.slice(0, start, start + values.numel()).reshape(values.shape());
      if (contributes) buffer->packed.copy_(values);
      start += values.numel();
    }
    segments.push_back({flat, op_for(sync)});
  }
  return segments;
}

std::vector<Segment> BufferReducer::pack_expected(bool has_samples) {
  std::vector<Buffer*> chosen;
  for (Buffer& buffer : buffers_) {
    if (buffer.steps_expected > 0) chosen.push_back(&buffer);
  }
  return pack(chosen, has_samples);
}

std::vector<Segment> BufferReducer::pack_unexpected(const Ledger& ledger, bool has_samples,
                                                    bool any_rank_has_samples) {
  std::vector<Buffer*> chosen;
  for (std::size_t index = 0; index < size(); ++index) {
    Buffer& buffer = buffers_[index];
    const bool has_result = buffer.steps_expected > 0 && any_rank_has_samples;
    if (ledger.buffer_changed(index) && !has_result) chosen.push_back(&buffer);
  }
  return pack(chosen, has_samples || !any_rank_has_samples);
}

void BufferReducer::unpack(const Ledger& ledger) {
  for (std::size_t index = 0; index < size(); ++index) {
    Buffer& buffer = buffers_[index];
    if (ledger.buffer_changed(index)) {
      if (buffer.sync == BufferSync::mean) {
        map_into("Reducer", buffer.packed, functor::Div{}, buffer.packed, buffer.terms);
      }
      preserve_for_graph(buffer.values);  // A second backward needs what its forward pass saw.
      buffer.values.copy_(buffer.packed);
      buffer.steps_expected = memory_steps;
    } else if (buffer.steps_expected > 0) {
      --buffer.steps_expected;
    }
    buffer.packed = buffer.terms = {};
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
