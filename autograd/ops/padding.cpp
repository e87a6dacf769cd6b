// Padding with a constant, or with the input's own elements. The input is copied once, whatever the
// number of dimensions, and the margins are then filled around it.
#include <algorithm>
#include <cstdlib>
#include <ranges>

#include <lockstep/autograd/ops/support.h>

namespace lockstep {

using namespace detail;

namespace {

/// What pad() adds to the two ends of one dimension. A negative width cuts.
struct Border {
  int dim;
  std::int64_t before;
  std::int64_t after;
};
using Borders = std::vector<Border>;

/// From the last dimension on.
Borders borders_of(const Tensor& input, const std::vector<std::int64_t>& widths) {
  require_defined("pad", input);
  if (widths.size() % 2 != 0 || widths.size() / 2 > input.shape().size()) {
    fail("pad: {} widths are not pairs for the dimensions of shape {}", widths.size(),
         input.shape());
  }
  Borders borders;
  for (std::size_t pair = 0; pair < widths.size(); pair += 2) {
    const int dim = input.dim() - 1 - static_cast<int>(borders.size());
    borders.push_back({dim, widths[pair], widths[pair + 1]});
  }
  return borders;
}

/// Takes away what the negative widths ask for.
Tensor cut_by(Tensor input, const Borders& borders) {
  for (const auto& [dim, before, after] : borders) {
    const std::int64_t size = input.size(dim);
    const std::int64_t end = size + std::min<std::int64_t>(after, 0);
    if (end < 0 || before < -end) {
      fail("pad: widths {} and {} cut more than dimension {} of shape {} has", before, after, dim,
           input.shape());
    }
    if (before < 0 || after < 0) input = input.slice(dim, std::max<std::int64_t>(-before, 0), end);
  }
  return input;
}

/// The functions below take only such borders.
Borders without_cuts(Borders borders) {
  for (auto& [dim, before, after] : borders) {
    before = std::max<std::int64_t>(before, 0);
    after = std::max<std::int64_t>(after, 0);
  }
  return borders;
}

template <class ArrayOrTensor>
ArrayOrTensor inside_of(ArrayOrTensor padded, std::span<const Border> borders) {
  for (const auto& [dim, before, after] : borders)
    padded = padded.slice(dim, before, padded.size(dim) - after);
  return padded;
}

/// A copy of the input, inside margins that are not yet filled.
Array with_empty_margins(const Array& input, const Borders& borders) {
  Shape shape = input.shape();
  for (const auto& [dim, before, after] : borders) {
    if (before > INT64_MAX - shape[dim] - after) {
      fail("pad: widths {} and {} are too large for shape {}", before, after, input.shape());
    }
    shape[dim] += before + after;
  }
  Array padded = empty_in_order_of(input, shape);
  inside_of(padded, borders).copy_(input);
  return padded;
}

/// The padding at one end of one dimension.
struct Margin {
  Array values() const { return region.slice(border.dim, begin, end); }

  Array region;  ///< The input with its padding, in this dimension and those before it in the list.
  Border border;
  std::int64_t begin;
  std::int64_t end;
};

/// In such an order that each margin can be filled from the input and the earlier margins.
std::vector<Margin> margins_of(const Array& padded, std::span<const Border> borders) {
  std::vector<Margin> margins;
  for (std::size_t index = 0; index < borders.size(); ++index) {
    const Border border = borders[index];
    const Array region = inside_of(padded, borders.subspan(index + 1));
    const std::int64_t size = region.size(border.dim);
    if (border.before > 0) margins.push_back({region, border, 0, border.before});
    if (border.after > 0) margins.push_back({region, border, size - border.after, size});
  }
  return margins;
}

/// The place inside a dimension of `size` whose value padding shows at `place`.
std::int64_t padded_from(PaddingMode mode, std::int64_t place, std::int64_t size) {
  if (mode == PaddingMode::replicate) return std::clamp<std::int64_t>(place, 0, size - 1);
  if (mode == PaddingMode::circular) return (place + size) % size;
  return size - 1 - std::abs(size - 1 - std::abs(place));
}

/// The strip of the region that a margin shows. One of a single element is repeated.
Array source_of(const Margin& margin, PaddingMode mode) {
  const auto [dim, before, after] = margin.border;
  const std::int64_t size = margin.region.size(dim) - before - after;
  const std::int64_t first = before + padded_from(mode, margin.begin - before, size);
  const std::int64_t last = before + padded_from(mode, margin.end - 1 - before, size);
  return margin.region.slice(dim, std::min(first, last), std::max(first, last) + 1);
}

Tensor in_order_for(PaddingMode mode, const Array& strip, int dim) {
  const bool is_mirrored = mode == PaddingMode::reflect && strip.size(dim) > 1;
  return is_mirrored ? Tensor(strip).flip({dim}) : Tensor(strip);
}

Tensor pad_with_own_elements(const Tensor& input, const Borders&, PaddingMode);

/// The transpose of that: adds each margin to the elements that it shows, and drops the margins.
Tensor fold_margins(const Tensor& input, const Borders& borders, PaddingMode mode) {
  const auto fold = [=](const Array& padded) {
    const Array sums = with_empty_margins(padded.to(compute_dtype(padded.dtype())), {});
    const std::vector<Margin> margins = margins_of(sums, borders);
    for (const Margin& margin : margins | std::views::reverse) {
      const Tensor terms = in_order_for(mode, margin.values(), margin.border.dim);
      const bool is_summed = mode == PaddingMode::replicate && margin.end - margin.begin > 1;
      Tensor(source_of(margin, mode)).add_(is_summed ? terms.sum(margin.border.dim, true) : terms);
    }
    return inside_of(sums, borders).to(padded.dtype());
  };
  return linear_map("pad", input, fold, [=](const Tensor& grad, const Spec& /*padded*/) {
    return pad_with_own_elements(grad, borders, mode);
  });
}

Tensor pad_with_own_elements(const Tensor& input, const Borders& borders, PaddingMode mode) {
  const auto fill = [=](const Array& inside) {
    Array padded = with_empty_margins(inside, borders);
    for (const Margin& margin : margins_of(padded, borders))
      margin.values().copy_(in_order_for(mode, source_of(margin, mode), margin.border.dim));
    return padded;
  };
  return linear_map("pad", input, fill, [=](const Tensor& grad, const Spec& /*input*/) {
    return fold_margins(grad, borders, mode);
  });
}

void require_enough_elements(const Shape& shape, const Borders& borders, PaddingMode mode) {
  for (const auto& [dim, before, after] : borders) {
    const std::int64_t size = shape[dim];
    const std::int64_t most =
        mode == PaddingMode::replicate ? INT32_MAX : size - (mode == PaddingMode::reflect ? 1 : 0);
    if (size == 0 || std::max(before, after) > most || size + before + after < 1) {
      fail("pad: in this mode, dimension {} of shape {} cannot be padded by {} and {}", dim, shape,
           before, after);
    }
  }
}

}  // namespace

Tensor pad(const Tensor& input, const std::vector<std::int64_t>& widths, args::Number value) {
  const Borders borders = borders_of(input, widths);
  if (borders.empty()) return input;
  const Borders added = without_cuts(borders);
  const auto fill = [added,
                     filler = array_of(full({}, value, options_like(input)))](const Array& inside) {
    Array padded = with_empty_margins(inside, added);
    for (const Margin& margin : margins_of(padded, added)) margin.values().copy_(filler);
    return padded;
  };
  return linear_map(
      "pad", cut_by(input, borders), fill,
      [added](const Tensor& grad, const Spec& /*input*/) { return inside_of(grad, added); });
}

Tensor pad(const Tensor& input, const std::vector<std::int64_t>& widths, PaddingMode mode) {
  if (mode == PaddingMode::zeros || widths.empty()) return pad(input, widths);
  const Borders borders = borders_of(input, widths);
  const Borders added = without_cuts(borders);
  require_enough_elements(input.shape(), borders, mode);
  if (mode != PaddingMode::circular) {
    const Tensor padded = pad_with_own_elements(input, added, mode);
    const Tensor kept = cut_by(padded, borders);
    return kept.numel() == padded.numel() ? kept : kept.clone();
  }
  // What wraps around is what the cuts leave.
  const Tensor kept = cut_by(input, borders);
  require_enough_elements(kept.shape(), added, mode);
  return pad_with_own_elements(kept, added, mode);
}

}  // namespace lockstep
