// What the rows of the table of ops are written with. After a change to one, run make_fixture.py.
#pragma once

#include <array>
#include <limits>

#include <lockstep/autograd/ops.h>

#include "ops/table.h"

namespace lockstep::test::rows {

inline std::array<Tensor, 5> five(const Tensors& inputs) {
  std::array<Tensor, 5> named;
  for (std::size_t index = 0; index < inputs.size(); ++index) named.at(index) = inputs[index];
  return named;
}

/// One or more outputs, from inputs named a to e.
#define OF(...)                                \
  [](const Tensors& inputs) {                  \
    const auto [a, b, c, d, e] = five(inputs); \
    return Tensors{__VA_ARGS__};               \
  }
/// For outputs that are spelt the same in PyTorch.
#define ALIKE(...) OF(__VA_ARGS__), #__VA_ARGS__

using Kind = Recipe::Kind;
using Cases = std::vector<Case>;
using Rows = std::vector<Row>;

constexpr double inf = std::numeric_limits<double>::infinity();

inline Recipe real(Shape shape) { return {Kind::variable, shape, -2, 2}; }
inline Recipe positive(Shape shape) { return {Kind::variable, shape, 0.5, 2}; }
inline Recipe fraction(Shape shape) { return {Kind::variable, shape, 0, 1}; }
inline Recipe statistic(Shape shape) { return {Kind::constant, shape, 0.5, 2}; }
inline Recipe below(double end, Shape shape) { return {Kind::integer, shape, 0, end}; }
inline Recipe flags(Shape shape) { return {Kind::boolean, shape, 0, 2}; }

using Maker = Recipe (*)(Shape);

inline Cases each(std::initializer_list<Shape> shapes, Maker make = real) {
  Cases cases;
  for (const Shape& shape : shapes) cases.push_back({make(shape)});
  return cases;
}

/// Plain, scalar and empty.
inline Cases one(Maker make = real) { return each({{2, 3}, {}, {0, 3}}, make); }

/// Plain, scalar and empty, with the second input broadcast to the first.
inline Cases onto(Maker first = real, Maker second = real) {
  return {{first({2, 3}), second({2, 3})},
          {first({2, 3}), second({3})},
          {first({2}), second({})},
          {first({}), second({})},
          {first({0, 2}), second({1, 2})}};
}

/// As above, and with the first broadcast too.
inline Cases two(Maker first = real, Maker second = real) {
  Cases cases = onto(first, second);
  cases.push_back({first({2, 1}), second({3})});
  cases.push_back({first({}), second({2})});
  return cases;
}

inline Cases alike_pairs(Maker second = real) {
  return {{real({2, 3}), second({2, 3})}, {real({}), second({})}, {real({0, 3}), second({0, 3})}};
}

// In composed_rows.cpp
Rows composed_pointwise();
Rows composed_reductions();
Rows composed_indexing();
Rows composed_spatial();
Rows composed_networks();

}  // namespace lockstep::test::rows
