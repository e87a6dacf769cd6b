// What the Reducer's tests share.
#pragma once

#include <cmath>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include <lockstep/lockstep.h>

#include "comm/layouts.h"
#include "support/devices.h"
#include "support/reentrant.h"

namespace lockstep::test {

/// Where the tests compute: "cpu", unless LOCKSTEP_TEST_DEVICES asks for a kind of device.
inline const Device home = [] {
  const char* rank = std::getenv("OMPI_COMM_WORLD_RANK");
  if (std::getenv("LOCKSTEP_TEST_DEVICES") == nullptr) return Device();
  return device(rank != nullptr ? std::stoi(rank) % 2 : 0);
}();
inline const TensorOptions float64{.dtype = Dtype::float64, .device = home};

inline Tensor reentrant_checkpoint(const Reentrant::Segment& segment, const Tensor& input) {
  return apply<Reentrant>({input}, segment)[0];
}

inline Tensor builtin_checkpoint(const Reentrant::Segment& segment, const Tensor& input) {
  return checkpoint([segment](const Tensors& in) { return Tensors{segment(in[0])}; }, {input})[0];
}

/// The identity, which runs `action` when backward passes through it.
inline Tensor on_the_way_back(const Tensor& input, const std::function<void()>& action) {
  Tensor output = input.clone();
  output.register_hook([action](const Tensor& /*gradient*/) {
    action();
    return Tensor();
  });
  return output;
}

/// Throws at once on "cpu". On a device with a stream, the next wait does.
inline void look_up_a_bad_index(Device device = home) {
  embedding(full({1}, 9, {Dtype::int64, device}), zeros({2, 1}, {.device = device}));
}

/// Values that every rank can work out for itself.
inline Tensor waves(const Shape& shape, double phase) {
  const auto wave = [&](std::int64_t i) { return std::sin(phase + 1.7 * static_cast<double>(i)); };
  return Tensor(tabulate(shape, Dtype::float64, wave).to(home));
}

inline testing::AssertionResult near(const Tensor& actual, const Tensor& expected,
                                     double tolerance = 1e-10) {
  if (!actual.defined() && !expected.defined()) return testing::AssertionSuccess();
  const auto is_near = [&](double a, double b) {
    return std::abs(a - b) <= tolerance * (1 + std::abs(b));
  };
  if (actual.defined() && expected.defined() && actual.shape() == expected.shape() &&
      std::ranges::equal(actual.to_vector<double>(), expected.to_vector<double>(), is_near)) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "got " << actual << ", expected " << expected;
}

inline testing::AssertionResult near(const Tensor& actual, double expected) {
  return near(actual, full(actual.defined() ? actual.shape() : Shape{}, expected, float64));
}

/// A collective.
inline testing::AssertionResult same_on_every_rank(const Tensor& own) {
  const Array first = Array(own).clone();
  Group::world().broadcast(first, 0);
  return same(own, first);
}

class OnEveryRank : public testing::Test {
 public:
  /// The mean over ranks of `value_on(rank)`.
  double mean_of(const std::function<double(int)>& value_on) const {
    double sum = 0;
    for (int other = 0; other < size; ++other) sum += value_on(other);
    return sum / size;
  }

  const Group world = Group::world();
  const int rank = world.rank();
  const int size = world.size();
  const int last = size - 1;
  const std::string last_rank = "rank " + std::to_string(last);
};

}  // namespace lockstep::test
