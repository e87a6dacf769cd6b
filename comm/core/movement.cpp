// Gather, all-gather, scatter and all-to-all, with parts of any length (MPI's "v" forms). The ranks
// first tell each other the lengths. The array is then transposed so that the dimension to cut
// comes first, which makes each part one run of bytes, and the transport moves those runs.

#include <numeric>
#include <vector>

#include <lockstep/comm/core/movement.h>

namespace lockstep::detail {
namespace {

Device home_of(const MoveContext& move) {
  return move.input.array.defined() ? move.input.array.device() : Device();
}

/// The input with `dim` in front, in a buffer that the transport can send.
Array stage_rows(MoveContext& move, int dim) {
  Payload staged = move.transport.stage({move.input.array.transpose(0, dim), move.input.ready});
  move.input.ready = staged.ready;
  return std::move(staged.array);
}

/// Undoes stage_rows().
Array unstage_rows(const MoveContext& move, const Array& rows, int dim) {
  return rows.transpose(0, dim).contiguous().to(home_of(move));
}

Array receive_buffer(MoveContext& move, const Shape& shape, Dtype dtype) {
  const Device device = move.transport.buffer_device(home_of(move));
  const Array& spare = move.spare;
  if (spare.defined() && spare.device() == device && spare.shape() == shape) return spare;
  Array fresh = Array::empty(shape, dtype, device);
  move.input.ready = record_beside(fresh);  // Any work so far may still be using that memory.
  return fresh;
}

Array buffer_to_join(MoveContext& move, const Group::Sizes& sizes, const Array& rows) {
  const std::int64_t total = std::reduce(sizes.begin(), sizes.end());
  return receive_buffer(move, rows.shape().with(0, total), rows.dtype());
}

/// A message for each rank's part. They start with the next rank up, so that the ranks do not all
/// crowd the same receiver.
std::vector<Message> to_each_rank(const Link& link, const std::vector<Array>& parts) {
  std::vector<Message> messages;
  for (int distance = 1; distance <= link.size(); ++distance) {
    const int peer = (link.rank() + distance) % link.size();
    messages.push_back({peer, parts[peer]});
  }
  return messages;
}

/// What a rank must know to receive its part of a scatter.
struct ScatterHeader {
  Shape shape;
  Dtype dtype{};
  int dim = 0;
};

}  // namespace

Group::Joined gather(MoveContext move, int dim, std::optional<int> root) {
  const Array rows = stage_rows(move, dim);
  const Group::Sizes sizes = all_gather_values(move.link, rows.size(0));
  const bool receives = !root || root == move.link.rank();
  const Array joined = receives ? buffer_to_join(move, sizes, rows) : Array();
  if (root) {
    MessageBatch batch{.sends = {{*root, rows}}};
    if (receives) batch.receives = to_each_rank(move.link, split_rows(joined, sizes));
    wait(move.transport.send_receive(batch, move.input.ready));
  } else {
    const GatherBuffers buffers{rows, joined, sizes};
    wait(move.transport.all_gather({&buffers, 1}, move.input.ready));
  }
  return {receives ? unstage_rows(move, joined, dim) : Array(), sizes};
}

Array scatter(MoveContext move, int dim, const Group::Sizes& sizes, int root) {
  MessageBatch batch;
  if (move.link.rank() == root) {
    batch.sends = to_each_rank(move.link, split_rows(stage_rows(move, dim), sizes));
  }
  std::vector<Message> headers = batch.sends;
  for (auto& [peer, part] : headers) part = pack(ScatterHeader{part.shape(), part.dtype(), dim});
  const Message own_header{root, pack(ScatterHeader{})};
  move.link.exchange(headers, {&own_header, 1});

  const auto header = unpack<ScatterHeader>(own_header.array);
  const Array part = receive_buffer(move, header.shape, header.dtype);
  batch.receives = {{root, part}};
  wait(move.transport.send_receive(batch, move.input.ready));
  return unstage_rows(move, part, header.dim);
}

Array all_to_all(MoveContext move, int dim, const Group::Sizes& sizes) {
  const Array rows = stage_rows(move, dim);
  const Group::Sizes arriving = all_to_all_values(move.link, sizes);
  const Array joined = buffer_to_join(move, arriving, rows);
  const MessageBatch batch{to_each_rank(move.link, split_rows(rows, sizes)),
                           to_each_rank(move.link, split_rows(joined, arriving))};
  wait(move.transport.send_receive(batch, move.input.ready));
  return unstage_rows(move, joined, dim);
}

}  // namespace lockstep::detail
