// Views: other shapes and strides over the same memory.
#include <algorithm>
#include <bitset>
#include <utility>

#include <lockstep/array/array.h>
#include <lockstep/array/core/access.h>
#include <lockstep/array/core/format.h>
#include <lockstep/array/core/geometry.h>

namespace lockstep {

using detail::ArrayAccess;
using detail::fail;
using detail::wrap_dim;

Array Array::reshape(const Shape& shape) const {
  const Shape wanted = detail::resolve_reshape(shape_, shape);
  if (const auto strides = detail::reshaped_strides(shape_, strides_, wanted)) {
    return ArrayAccess::view(*this, wanted, *strides, offset_);
  }
  return ArrayAccess::view(contiguous(), wanted, detail::contiguous_strides(wanted), 0);
}

Array Array::permute(const Shape& dims) const {
  Shape shape;
  Shape strides;
  std::bitset<Shape::max_size> seen;
  for (const std::int64_t given : dims) {
    const int from = wrap_dim("permute", given, shape_);
    seen.set(from);
    shape.push_back(shape_[from]);
    strides.push_back(strides_[from]);
  }
  if (dims.size() != shape_.size() || seen.count() != shape_.size()) {
    fail("permute: {} does not name each dimension of shape {} once", dims, shape_);
  }
  return ArrayAccess::view(*this, shape, strides, offset_);
}

Array Array::transpose(int first, int second) const {
  first = wrap_dim("transpose", first, shape_);
  second = wrap_dim("transpose", second, shape_);
  Array view = *this;
  std::swap(view.shape_[first], view.shape_[second]);
  std::swap(view.strides_[first], view.strides_[second]);
  return view;
}

Array Array::slice(int dim, std::int64_t begin, std::int64_t end, std::int64_t step) const {
  dim = wrap_dim("slice", dim, shape_);
  if (step < 1) fail("slice: the step must be positive, not {}", step);
  // As in Python: a negative bound counts from the end, and one out of range is clamped.
  const auto resolve = [size = shape_[dim]](std::int64_t bound) {
    return std::clamp<std::int64_t>(bound < 0 ? bound + size : bound, 0, size);
  };
  begin = resolve(begin);
  const std::int64_t span = resolve(end) - begin;
  if (span <= 0) return ArrayAccess::view(*this, shape_.with(dim, 0), strides_, offset_);
  step = std::min(step, span);
  return ArrayAccess::view(*this, shape_.with(dim, detail::divide_up(span, step)),
                           strides_.with(dim, strides_[dim] * step),
                           offset_ + begin * strides_[dim]);
}

Array Array::select(int dim, std::int64_t index) const {
  dim = wrap_dim("select", dim, shape_);
  if (index < -shape_[dim] || index >= shape_[dim]) {
    fail("select: index {} is outside dimension {} of shape {}", index, dim, shape_);
  }
  if (index < 0) index += shape_[dim];
  return ArrayAccess::view(*this, shape_.erased(dim), strides_.erased(dim),
                           offset_ + index * strides_[dim]);
}

Array Array::unsqueeze(int dim) const {
  const int places = this->dim() + 1;
  if (dim < -places || dim >= places) fail("unsqueeze: shape {} has no place {}", shape_, dim);
  if (dim < 0) dim += places;
  const std::int64_t stride = dim == this->dim() ? 1 : shape_[dim] * strides_[dim];
  return ArrayAccess::view(*this, shape_.inserted(dim, 1), strides_.inserted(dim, stride), offset_);
}

Array Array::expand(const Shape& shape) const {
  if (shape == shape_) return *this;
  if (shape.size() < shape_.size()) fail("expand: shape {} cannot become {}", shape_, shape);
  const std::size_t added = shape.size() - shape_.size();
  Shape wanted = shape;
  Shape strides;
  for (std::size_t place = 0; place < shape.size(); ++place) {
    const bool existed = place >= added;
    if (existed && wanted[place] == -1) wanted[place] = shape_[place - added];
    const bool kept = existed && wanted[place] == shape_[place - added];
    strides.push_back(kept ? strides_[place - added] : 0);
  }
  if (!detail::broadcasts_to(shape_, wanted)) {
    fail("expand: shape {} cannot become {}", shape_, shape);
  }
  detail::checked_bytes(wanted, dtype_);
  return ArrayAccess::view(*this, wanted, strides, offset_);
}

}  // namespace lockstep
