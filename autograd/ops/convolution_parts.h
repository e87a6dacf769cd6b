// A convolution ties three parts together: input, weight and output. Any two give the third.
#pragma once

#include <array>
#include <cstddef>

#include <lockstep/array/backend/kernels.h>

namespace lockstep::detail::convolution {

enum Part : std::size_t { input_part, weight_part, output_part, part_count };

using Parts = std::array<Array, part_count>;

struct Geometry {
  Window window;
  std::int64_t groups;
  std::array<Shape, part_count> shapes;
};

/// The part that is undefined among `parts`, by the fastest method that suits. All are real, and
/// have PyTorch's shapes.
Array solve(const char* op, Part wanted, const Geometry&, const Parts& parts);

}  // namespace lockstep::detail::convolution
