#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <functional>
#include <numeric>

#include <lockstep/array/array.h>

#include "support/expect.h"

namespace lockstep::test {
namespace {

// A fixed seed, so that a failure in CI can be repeated. Set RC_PARAMS to try others.
[[maybe_unused]] const int seeded = setenv("RC_PARAMS", "seed=1", /*replace=*/0);

using Values = std::vector<std::int64_t>;

std::int64_t any_below(std::int64_t limit) {
  return *rc::gen::resize(rc::kNominalSize, rc::gen::inRange<std::int64_t>(0, limit));
}

/// Each element is its own place in memory.
Array counting(const Shape& shape) {
  Values values(shape.numel());
  std::iota(values.begin(), values.end(), 0);
  return Array::from_vector(values, shape);
}

/// An array as a plain list of its values, on which every view is a loop.
struct Model {
  Shape shape;
  Values values;

  /// `source` turns a position in the result into one in this.
  Model gathered(const Shape& result, const std::function<Shape(Shape)>& source) const {
    Model made{result, {}};
    for (std::int64_t place = 0; place < result.numel(); ++place) {
      Shape position = result;
      std::int64_t rest = place;
      for (std::size_t dim = result.size(); dim-- > 0; rest /= result[dim]) {
        position[dim] = rest % result[dim];
      }
      position = source(position);
      std::int64_t from = 0;
      for (std::size_t dim = 0; dim < shape.size(); ++dim) from = from * shape[dim] + position[dim];
      made.values.push_back(values.at(from));
    }
    return made;
  }
};

/// Up to four sizes, ones among them, whose product is `count`.
Shape any_shape_of(std::int64_t count) {
  Shape shape;
  for (std::int64_t more = any_below(4); more > 0; --more) {
    const std::int64_t size = std::gcd(count, 1 + any_below(12));
    shape.push_back(size);
    count /= size;
  }
  return shape.inserted(any_below(std::ssize(shape) + 1), count);
}

void take_any_view(Array& array, Model& model) {
  const Shape shape = model.shape;
  const auto dim = static_cast<int>(any_below(array.dim()));
  const std::int64_t begin = any_below(shape[dim]);
  switch (any_below(5)) {
    case 0: {
      const auto other = static_cast<int>(any_below(array.dim()));
      const auto swapped = [&](Shape at) { return at.with(dim, at[other]).with(other, at[dim]); };
      array = array.transpose(dim, other - array.dim());
      model = model.gathered(swapped(shape), swapped);
      return;
    }
    case 1: {
      const std::int64_t step = 1 + any_below(2);
      const std::int64_t first = begin / 2;
      array = array.slice(dim, first, shape[dim] + 5, step);
      model = model.gathered(shape.with(dim, (shape[dim] - first + step - 1) / step),
                             [&](Shape at) { return at.with(dim, first + at[dim] * step); });
      return;
    }
    case 2:
      array = array.select(dim, begin - shape[dim]).unsqueeze(0);
      model = model.gathered(shape.erased(dim).inserted(0, 1),
                             [&](Shape at) { return at.erased(0).inserted(dim, begin); });
      return;
    case 3:
      model.shape = any_shape_of(shape.numel());
      array = array.reshape(model.shape.with(0, -1));
      return;
    default:
      if (array.dim() > 4) return;
      array = array.unsqueeze(dim).expand(shape.inserted(dim, 2));
      model = model.gathered(array.shape(), [&](Shape at) { return at.erased(dim); });
  }
}

RC_GTEST_PROP(Views, AgreeWithANaiveModel, ()) {
  for (int trial = 0; trial < 5; ++trial) {
    Array array = counting(any_shape_of(144));
    Model model{array.shape(), array.to_vector<std::int64_t>()};
    for (int step = 0; step < 6; ++step) {
      take_any_view(array, model);
      RC_ASSERT(array.shape() == model.shape);
      RC_ASSERT(array.to_vector<std::int64_t>() == model.values);
      RC_ASSERT(array.clone().to(Dtype::float32).to_vector<std::int64_t>() == model.values);
    }
  }
}

RC_GTEST_PROP(Views, CopyReadsEverythingBeforeItWrites, ()) {
  const Array memory = counting({6, 6});
  const auto any_window = [&] {
    const std::int64_t top = any_below(3);
    const std::int64_t left = any_below(2);
    const std::int64_t step = 1 + any_below(2);
    const Array window = memory.slice(0, top, top + 3).slice(1, left, left + 3 * step, step);
    return any_below(2) == 0 ? window : window.transpose(0, 1);
  };
  const Array target = any_window();
  const Array source = any_below(3) == 0 ? any_window().select(0, 1) : any_window();

  Values expected = memory.to_vector<std::int64_t>();
  const Values places = target.to_vector<std::int64_t>();
  const Values values = source.expand({3, 3}).to_vector<std::int64_t>();
  for (std::size_t i = 0; i < places.size(); ++i) expected[places[i]] = values[i];
  target.copy_(source);
  RC_ASSERT(memory.to_vector<std::int64_t>() == expected);
}

TEST(Views, ReshapeCopiesOnlyWhenItMust) {
  const Array array = counting({4, 6});
  EXPECT_TRUE(array.slice(1, 0, 4).reshape({2, 2, 2, 2}).shares_memory_with(array));
  EXPECT_TRUE(array.slice(1, 0, 6, 2).reshape({12}).shares_memory_with(array));
  EXPECT_TRUE(array.transpose(0, 1).reshape({3, 2, 1, 4}).shares_memory_with(array));
  EXPECT_FALSE(array.transpose(0, 1).reshape({24}).shares_memory_with(array));
  EXPECT_FALSE(array.slice(1, 0, 4).reshape({16}).shares_memory_with(array));
}

TEST(Views, ShareOneVersionCounter) {
  const Array array = counting({2, 2});
  const std::uint64_t before = array.version();
  array.transpose(0, 1).select(0, 1).fill_(9);
  EXPECT_GT(array.version(), before);
  EXPECT_EQ(array.to_vector<std::int64_t>(), (Values{0, 9, 2, 9}));
}

TEST(Views, CountIn64Bits) {
  constexpr std::int64_t rows = std::int64_t{3} << 32;
  const Array vast = counting({3}).expand({rows, 3});
  EXPECT_EQ(vast.numel(), 3 * rows);
  EXPECT_EQ(vast.slice(0, 1, rows, 3).size(0), rows / 3);
  EXPECT_EQ(vast.reshape({3, -1, 3}).select(1, rows / 3 - 1).select(1, 2).to_vector<std::int64_t>(),
            (Values{2, 2, 2}));
  EXPECT_ERROR(vast.expand({rows, rows, 3}), "64 bits");
}

TEST(Views, RefuseWhatDoesNotFit) {
  const Array array = counting({2, 3});
  EXPECT_ERROR(array.reshape({4, -1}), "reshape:", "[2, 3]", "[4, -1]");
  EXPECT_ERROR(array.reshape({-1, -1}), "reshape:", "[-1, -1]");
  EXPECT_ERROR(counting({0}).reshape({0, -1}), "reshape:", "[0, -1]");
  EXPECT_ERROR(array.permute({0, 0}), "permute:", "[0, 0]");
  EXPECT_ERROR(array.transpose(0, 2), "transpose:", "dimension 2");
  EXPECT_ERROR(array.slice(0, 0, 2, 0), "slice:", "not 0");
  EXPECT_ERROR(array.select(1, -4), "select:", "-4", "[2, 3]");
  EXPECT_ERROR(array.expand({4, 3}), "expand:", "[2, 3]", "[4, 3]");
  EXPECT_ERROR(array.expand({-1, 2, 3}), "[-1, 2, 3]");
  EXPECT_ERROR(array.copy_(counting({2})), "copy_:", "[2]", "[2, 3]");
  EXPECT_ERROR(array.item<int>(), "item:", "[2, 3]");
  EXPECT_ERROR(Array::from_vector(Values{1}, {2}), "[2]", "1 were given");
}

}  // namespace
}  // namespace lockstep::test
