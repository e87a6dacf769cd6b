// The conformance suite of Transport's calls that move data. The layouts give it MPI, shared
// memory, a group of one, and NCCL where each rank has a GPU. The suites Reductions and Movement
// use the same layouts to reach the other calls through Group.

#include <numeric>

#include "comm/conformance.h"

namespace lockstep::test {
namespace {

using detail::GatherBuffers;
using detail::MessageBatch;
using detail::Transport;

class Transports : public Conformance {
 public:
  /// Runs `body` as one collective, with the transport that the layout's devices lead to.
  void with_transport(const std::function<void(Transport&, Device buffers)>& body) const {
    detail::GroupState& state = detail::GroupAccess::state(group);
    state.run(detail::describe({}, home), [&](const detail::Agreement& agreement) {
      Transport& transport = state.transport_for(agreement);
      body(transport, transport.buffer_device(home));
    });
  }

  static Array staged(const Transport& transport, const Array& array) {
    return transport.stage({array, detail::record_beside(array)}).array;
  }
};

TEST_P(Transports, MessagesBetweenTwoRanksPairUpInOrder) {
  const std::array<std::int64_t, 3> lengths{100, 0, 7};
  with_transport([&](Transport& transport, Device buffers) {
    MessageBatch batch;
    for (int peer = 0; peer < size; ++peer) {  // This rank is among its own peers.
      for (const std::int64_t length : lengths) {
        batch.sends.push_back({peer, staged(transport, samples((rank * size) + peer, {length}))});
        batch.receives.push_back({peer, Array::empty({length}, Dtype::float32, buffers)});
      }
    }
    detail::wait(transport.send_receive(batch, detail::backend_of(buffers).record()));
    for (const auto& [peer, array] : batch.receives) {
      EXPECT_TRUE(same(array, samples((peer * size) + rank, array.shape()).to(buffers)));
    }
  });
}

TEST_P(Transports, AStagedArrayKeepsItsValuesWhateverItsStrides) {
  with_transport([&](Transport& transport, Device buffers) {
    const Array sent = staged(transport, samples(rank, {4, 9}).transpose(0, 1));
    const Array received = Array::empty({9, 4}, Dtype::float32, buffers);
    const int previous = (rank + last) % size;
    const MessageBatch ring{{{(rank + 1) % size, sent}}, {{previous, received}}};
    detail::wait(transport.send_receive(ring, detail::backend_of(buffers).record()));
    EXPECT_TRUE(same(received, samples(previous, {4, 9}).transpose(0, 1).to(buffers)));
  });
}

TEST_P(Transports, AllGatherFillsSeveralArraysInPlaceOrNot) {
  for (const std::int64_t growth : {0, 11}) {
    Group::Sizes sizes(size);
    for (int r = 0; r < size; ++r) sizes[r] = growth == 0 ? 13 : growth * r;
    const Shape shape{std::reduce(sizes.begin(), sizes.end()), 3};
    with_transport([&](Transport& transport, Device buffers) {
      const Array floats = samples(1, shape).to(buffers);
      const Array bytes = samples(2, shape, Dtype::uint8).to(buffers);
      const Array in_place = Array::zeros(shape, Dtype::uint8, buffers);
      const Array own_bytes = detail::split_rows(in_place, sizes)[rank];
      own_bytes.copy_(detail::split_rows(bytes, sizes)[rank]);
      const std::array all{GatherBuffers{detail::split_rows(floats, sizes)[rank],
                                         Array::zeros(shape, Dtype::float32, buffers), sizes},
                           GatherBuffers{own_bytes, in_place, sizes}};
      detail::wait(transport.all_gather(all, detail::backend_of(buffers).record()));
      EXPECT_TRUE(same(all[0].joined, floats));
      EXPECT_TRUE(same(in_place, bytes));
    });
  }
}

TEST_P(Transports, GatherInPlaceCompletesEveryRanksSlices) {
  const std::array wholes{samples(1, {64L * size}), samples(2, {5}),
                          samples(3, {333}, Dtype::int64)};
  std::vector<Array> flats;
  for (const Array& whole : wholes) {
    flats.push_back(full(whole.shape(), -99, whole.dtype()));
    detail::slice_of_rank(flats.back(), size, rank).copy_(detail::slice_of_rank(whole, size, rank));
  }
  detail::gather_in_place(group, flats, detail::Call::Kind::sharded_step, 0);
  for (std::size_t i = 0; i < wholes.size(); ++i) EXPECT_TRUE(same(flats[i], wholes.at(i)));
}

RUN_IN_EVERY_LAYOUT(Transports);
RUN_ON_DEVICES(Transports);

}  // namespace
}  // namespace lockstep::test
