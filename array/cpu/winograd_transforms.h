// The linear maps of Winograd's minimal filtering algorithm F(4, 3), after Lavin and Gray.
//
// Four results of a filter g of three taps on six pixels d are results(pixels(d) filter(g)), where
// the product is element-wise. That takes six multiplications rather than twelve. The maps evaluate
// and interpolate polynomials at 0, ±a, ±b and infinity.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include <lockstep/array/cpu/vectorized.h>

namespace lockstep::detail::cpu::winograd {

constexpr std::int64_t result_side = 4;
constexpr std::int64_t pixel_side = 6;

// These points give a fraction of the rounding error of the usual 1 and 2 (Barabasz et al., 2020).
constexpr float a = 0.625F;
constexpr float b = 1.5F;
constexpr float aa = a * a;
constexpr float bb = b * b;
constexpr float at_zero = 1 / (aa * bb);
constexpr float at_a = 1 / (2 * aa * (aa - bb));
constexpr float at_b = 1 / (2 * bb * (bb - aa));

constexpr auto pixels = []<class V>(const std::array<V, 6>& d) {
  const V even_a = d[4] - bb * d[2];
  const V odd_a = d[3] - bb * d[1];
  const V even_b = d[4] - aa * d[2];
  const V odd_b = d[3] - aa * d[1];
  return std::array<V, 6>{d[4] - (aa + bb) * d[2] + aa * bb * d[0],
                          even_a + a * odd_a,
                          even_a - a * odd_a,
                          even_b + b * odd_b,
                          even_b - b * odd_b,
                          d[5] - (aa + bb) * d[3] + aa * bb * d[1]};
};

constexpr auto filter = []<class V>(const std::array<V, 3>& g) {
  const V even_a = g[0] + aa * g[2];
  const V even_b = g[0] + bb * g[2];
  return std::array<V, 6>{at_zero * g[0],
                          at_a * (even_a + a * g[1]),
                          at_a * (even_a - a * g[1]),
                          at_b * (even_b + b * g[1]),
                          at_b * (even_b - b * g[1]),
                          g[2]};
};

constexpr auto results = []<class V>(const std::array<V, 6>& m) {
  const V even_a = m[1] + m[2];
  const V odd_a = m[1] - m[2];
  const V even_b = m[3] + m[4];
  const V odd_b = m[3] - m[4];
  return std::array<V, 4>{m[0] + even_a + even_b, a * odd_a + b * odd_b, aa * even_a + bb * even_b,
                          m[5] + aa * a * odd_a + bb * b * odd_b};
};

// The gradient of the filter runs through the transposes of the last two.
constexpr auto results_transposed = []<class V>(const std::array<V, 4>& y) {
  const V even_a = y[0] + aa * y[2];
  const V odd_a = y[1] + aa * y[3];
  const V even_b = y[0] + bb * y[2];
  const V odd_b = y[1] + bb * y[3];
  return std::array<V, 6>{
      y[0], even_a + a * odd_a, even_a - a * odd_a, even_b + b * odd_b, even_b - b * odd_b, y[3]};
};

constexpr auto filter_transposed = []<class V>(const std::array<V, 6>& u) {
  const V even_a = u[1] + u[2];
  const V even_b = u[3] + u[4];
  return std::array<V, 3>{at_zero * u[0] + at_a * even_a + at_b * even_b,
                          at_a * a * (u[1] - u[2]) + at_b * b * (u[3] - u[4]),
                          u[5] + at_a * aa * even_a + at_b * bb * even_b};
};

/// Applies `map` down and across a square of `side`, for `channels` at each place. from(place) and
/// to(place) say where the channels lie, counting places row by row. Returns zeros if all that it
/// wrote is finite.
template <int lanes, std::size_t side, class Map, class From, class To>
std::array<Vector<float, lanes>, 1> transform(Map map, std::int64_t channels, From from, To to) {
  using Lanes = Vector<float, lanes>;
  using Mapped = decltype(map(std::array<Lanes, side>()));
  constexpr std::size_t mapped_side = std::tuple_size_v<Mapped>;
  std::array<Lanes, 1> zeros{};
  for (std::int64_t channel = 0; channel < channels; channel += lanes) {
    std::array<std::array<Lanes, side>, mapped_side> rows;
#pragma GCC unroll 6
    for (std::size_t j = 0; j < side; ++j) {
      std::array<Lanes, side> column;
#pragma GCC unroll 6
      for (std::size_t i = 0; i < side; ++i)
        column[i] = vector_at<lanes>(from(i * side + j) + channel).lanes;
      const Mapped mapped = map(column);
#pragma GCC unroll 6
      for (std::size_t i = 0; i < mapped_side; ++i) rows[i][j] = mapped[i];
    }
#pragma GCC unroll 6
    for (std::size_t i = 0; i < mapped_side; ++i) {
      const Mapped mapped = map(rows[i]);
      Lanes probe{};
#pragma GCC unroll 6
      for (std::size_t j = 0; j < mapped_side; ++j) {
        vector_at<lanes>(to(i * mapped_side + j) + channel).lanes = mapped[j];
        probe += mapped[j] * 0;
      }
      zeros[0] += probe;
    }
  }
  return zeros;
}

}  // namespace lockstep::detail::cpu::winograd
