// Which gradients share a bucket.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include <lockstep/reducer/bucket_hook.h>

namespace lockstep::detail {

struct NamedArray {
  std::string name;
  Array values;
};

/// For each bucket, the numbers of its parameters.
using Layout = std::vector<std::vector<std::size_t>>;

/// Fills buckets of one dtype each with the parameters in `order`. A bucket is full once it has
/// `bucket_bytes`, and buckets are numbered in the order in which they fill.
Layout plan_layout(std::span<const NamedArray> parameters, std::span<const std::size_t> order,
                   std::size_t bucket_bytes);

/// A collective: memory that `group` can sum in place, cut up as `layout` says.
std::vector<GradientBucket> allocate_buckets(std::span<const NamedArray> parameters, const Layout&,
                                             const Group& group);

}  // namespace lockstep::detail
