// Winograd's F(2, 3), after Lavin and Gray: two results of a filter of three taps are
// results(pixels(d) filter(g)), which takes four products rather than six. Applied down and across,
// a square of 2 by 2 results takes 16 rather than 36.
#pragma once

#include <array>
#include <cstddef>

#include <lockstep/array/cpu/vector.h>

namespace lockstep::detail::cpu::winograd {

constexpr int channel_lanes = 8;

/// Eight channels at each of some places.
template <std::size_t count>
using Line = std::array<Vector<float, channel_lanes>, count>;

constexpr auto pixels = [](const Line<4>& d) {
  return Line<4>{d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]};
};
constexpr auto filter = [](const Line<3>& g) {
  return Line<4>{g[0], (g[0] + g[2] + g[1]) * 0.5F, (g[0] + g[2] - g[1]) * 0.5F, g[2]};
};
constexpr auto results = [](const Line<4>& m) {
  return Line<2>{m[0] + m[1] + m[2], m[1] - m[2] - m[3]};
};

// The gradient of the filter runs through the transposes of the last two.
constexpr auto results_transposed = [](const Line<2>& y) {
  return Line<4>{y[0], y[0] + y[1], y[0] - y[1], -y[1]};
};
constexpr auto filter_transposed = [](const Line<4>& u) {
  return Line<3>{u[0] + (u[1] + u[2]) * 0.5F, (u[1] - u[2]) * 0.5F, (u[1] + u[2]) * 0.5F + u[3]};
};

/// Applies `map` down and across a square of `side`, for `channels` at each place. from(place) and
/// to(place) say where the channels lie, counting places row by row.
template <std::size_t side, class Map, class From, class To>
void transform(Map map, std::int64_t channels, From from, To to) {
  using Mapped = decltype(map(Line<side>()));
  constexpr std::size_t mapped_side = std::tuple_size_v<Mapped>;
  for (std::int64_t channel = 0; channel < channels; channel += channel_lanes) {
    std::array<Line<side>, mapped_side> rows;
#pragma GCC unroll 4
    for (std::size_t j = 0; j < side; ++j) {
      Line<side> column;
#pragma GCC unroll 4
      for (std::size_t i = 0; i < side; ++i)
        column[i] = vector_at<channel_lanes>(from(i * side + j) + channel).lanes;
      const Mapped mapped = map(column);
#pragma GCC unroll 4
      for (std::size_t i = 0; i < mapped_side; ++i) rows[i][j] = mapped[i];
    }
#pragma GCC unroll 4
    for (std::size_t i = 0; i < mapped_side; ++i) {
      const Mapped mapped = map(rows[i]);
#pragma GCC unroll 4
      for (std::size_t j = 0; j < mapped_side; ++j) {
        vector_at<channel_lanes>(to(i * mapped_side + j) + channel).lanes = mapped[j];
      }
    }
  }
}

}  // namespace lockstep::detail::cpu::winograd
