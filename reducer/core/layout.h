// Which gradients share a bucket.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include <lockstep/array/core/dispatch.h>
#include <lockstep/reducer/bucket_hook.h>

namespace lockstep::detail {

struct NamedArray {
  std::string name;
  Array values;
};

/// The dtype in which a parameter's gradients are summed. It is float32 for 16-bit parameters,
/// since a sum or a share can overflow or underflow where the mean does not.
inline Dtype sum_dtype(const Array& parameter) { return compute_dtype(parameter.dtype()); }
inline std::size_t slot_bytes(const Array& parameter) {
  return static_cast<std::size_t>(parameter.numel()) * size_of(sum_dtype(parameter));
}

/// For each bucket, the numbers of its parameters.
using Layout = std::vector<std::vector<std::size_t>>;

/// Fills buckets of one dtype each with the parameters in `order`. A bucket is full once it has
/// `bucket_bytes`, and buckets are numbered in the order in which they fill.
Layout plan_layout(std::span<const NamedArray> parameters, std::span<const std::size_t> order,
                   std::size_t bucket_bytes);

/// A collective: memory that `group` can sum in place, cut up as `layout` says.
std::vector<GradientBucket> allocate_buckets(std::span<const NamedArray> parameters, const Layout&,
                                             const Group& group);

/// Call it before a slot is written to. Arrays that still show the slot, such as an earlier `.grad`
/// that a graph has saved, move to a copy of their own, and the slot keeps its memory and values.
void reclaim_slot(Array& slot);

}  // namespace lockstep::detail
