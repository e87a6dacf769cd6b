// Groups on every backend, and the values that tests send through them.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <ostream>
#include <string>
#include <vector>

#include <lockstep/comm/core/options.h>
#include <lockstep/comm/group.h>

#include "support/expect.h"

namespace lockstep::test {

struct Layout {
  const char* name;
  int (*machine_of)(int rank);
  bool share_memory = true;
  Device (*device_of)(int rank) = [](int) { return Device(); };

  friend std::ostream& operator<<(std::ostream& out, const Layout& layout) {
    return out << layout.name;
  }
};

inline const std::array layouts{
    Layout{"Shared", [](int) { return 0; }},
    Layout{"Mpi", [](int) { return 0; }, false},
    Layout{"Pairs", [](int rank) { return rank / 2; }},
    Layout{"Alternating", [](int rank) { return rank % 2; }},
    Layout{"OneAndTheRest", [](int rank) { return rank == 0 ? 0 : 1; }},
};

inline constexpr std::array all_dtypes{Dtype::boolean, Dtype::uint8,   Dtype::int32,
                                       Dtype::int64,   Dtype::float16, Dtype::bfloat16,
                                       Dtype::float32, Dtype::float64};

/// Gives each test a fresh group in one of the layouts, with chunks so small that all arrays span
/// some.
class InEveryLayout : public testing::TestWithParam<Layout> {
 public:
  static constexpr std::int64_t chunk_bytes = 64;

  static detail::GroupOptions options() {
    return {.share_memory = GetParam().share_memory,
            .machine = GetParam().machine_of(Group::world().rank()),
            .chunk_bytes = chunk_bytes,
            .timeout = 30};
  }
  static Group make_group(const detail::GroupOptions& options) {
    return detail::duplicate_with(Group::world(), options);
  }

  const Group group = make_group(options());
  const int rank = group.rank();
  const int size = group.size();
  const int last = size - 1;
};

inline Array tabulate(const Shape& shape, Dtype dtype,
                      const std::function<double(std::int64_t)>& value_at) {
  std::vector<double> values(shape.numel());
  for (std::int64_t i = 0; i < shape.numel(); ++i) values[i] = value_at(i);
  return Array::from_vector(values, shape).to(dtype);
}

/// Differs by rank and by index, and is small enough for its sums to be exact in every dtype.
inline double sample(int rank, std::int64_t index, Dtype dtype = Dtype::float32) {
  const auto value = ((index * 7) + (std::int64_t{rank} * 11) + (index / 5 * rank)) % 31;
  if (dtype == Dtype::boolean) return value % 3 == 0 ? 1 : 0;
  return static_cast<double>(dtype == Dtype::uint8 ? value : value - 15);
}

inline Array samples(int rank, const Shape& shape, Dtype dtype = Dtype::float32) {
  return tabulate(shape, dtype, [&](std::int64_t i) { return sample(rank, i, dtype); });
}

inline testing::AssertionResult same(const Array& actual, const Array& expected) {
  if (actual.dtype() == expected.dtype() && actual.shape() == expected.shape() &&
      actual.to_vector<double>() == expected.to_vector<double>()) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure()
         << "got " << to_string(actual.dtype()) << actual.shape() << " " << actual << ", expected "
         << to_string(expected.dtype()) << expected.shape() << " " << expected;
}

}  // namespace lockstep::test

#define RUN_IN_EVERY_LAYOUT(Suite)                                                    \
  INSTANTIATE_TEST_SUITE_P(Comm, Suite, testing::ValuesIn(::lockstep::test::layouts), \
                           testing::PrintToStringParamName())

#define EXPECT_GROUP_ERROR(statement, ...)                      \
  EXPECT_TRUE(::lockstep::test::throws<::lockstep::GroupError>( \
      [&] { static_cast<void>(statement); }, {__VA_ARGS__}))
