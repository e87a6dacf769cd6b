#include <algorithm>

#include <lockstep/reducer/buffer_averager.h>

namespace lockstep::detail {
namespace {
/// How many steps a buffer goes on travelling after its last change.
constexpr int memory_steps = 8;
}  // namespace

BufferAverager::BufferAverager(const std::vector<Array>& buffers) {
  for (const Array& values : buffers) {
    if (is_floating(values.dtype())) buffers_.push_back({values, values.version()});
  }
}

void BufferAverager::write_changes(Ledger& ledger) const {
  for (std::size_t index = 0; index < size(); ++index) {
    ledger.set_buffer_changed(index, buffers_[index].values.version() != buffers_[index].version);
  }
}

std::vector<Segment> BufferAverager::pack(const std::vector<Buffer*>& chosen) {
  if (chosen.empty()) return {};
  std::int64_t total = 0;
  for (const Buffer* buffer : chosen) total += buffer->values.numel();
  const Array flat = Array::empty({total}, Dtype::float64, chosen[0]->values.device());
  std::int64_t start = 0;
  for (Buffer* buffer : chosen) {
    const Array& values = buffer->values;
    buffer->packed = flat.slice(0, start, start + values.numel()).reshape(values.shape());
    buffer->packed.copy_(values);
    start += values.numel();
  }
  return {{flat, ReduceOp::mean}};
}

std::vector<Segment> BufferAverager::pack_expected() {
  std::vector<Buffer*> chosen;
  for (Buffer& buffer : buffers_) {
    if (buffer.steps_expected > 0) chosen.push_back(&buffer);
  }
  return pack(chosen);
}

std::vector<Segment> BufferAverager::pack_unexpected(const Ledger& ledger) {
  std::vector<Buffer*> chosen;
  for (std::size_t index = 0; index < size(); ++index) {
    Buffer& buffer = buffers_[index];
    if (ledger.buffer_changed(index) && buffer.steps_expected == 0) chosen.push_back(&buffer);
  }
  return pack(chosen);
}

void BufferAverager::unpack(const Ledger& ledger) {
  for (std::size_t index = 0; index < size(); ++index) {
    Buffer& buffer = buffers_[index];
    if (ledger.buffer_changed(index)) {
      buffer.values.copy_(buffer.packed);
      buffer.steps_expected = memory_steps;
    } else if (buffer.steps_expected > 0) {
      --buffer.steps_expected;
    }
    buffer.packed = {};
  }
  // Only now, since buffers may be views of one array, and so share a version.
  for (Buffer& buffer : buffers_) buffer.version = buffer.values.version();
}

std::vector<std::int64_t> BufferAverager::expectations() const {
  std::vector<std::int64_t> steps(size());
  std::ranges::transform(buffers_, steps.begin(), &Buffer::steps_expected);
  return steps;
}

void BufferAverager::restore(const std::vector<std::int64_t>& expectations) {
  for (std::size_t index = 0; index < size(); ++index) {
    buffers_[index].steps_expected = std::max<std::int64_t>(expectations[index], 0);
    buffers_[index].version = buffers_[index].values.version();
  }
}

}  // namespace lockstep::detail
