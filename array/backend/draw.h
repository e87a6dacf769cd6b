// Random arrays.
#pragma once

#include <lockstep/array/backend/kernels.h>
#include <lockstep/array/random.h>
#include <lockstep/base/scoped.h>

namespace lockstep::detail {

/// While one lives, default_generator() on this thread is another.
class DefaultGenerator {
 public:
  [[nodiscard]] explicit DefaultGenerator(Generator);

 private:
  Generator generator_;
  Scoped<const Generator*> in_use_;
};

Array random_array(const Distribution&, const Shape&, Dtype, Device, const Generator&);
/// int64, from `low` up to but without `high`.
Array random_integers(std::int64_t low, std::int64_t high, const Shape&, Device, const Generator&);
/// 0 to `count` - 1 in random order, as int64 on the host.
Array random_permutation(std::int64_t count, const Generator&);

}  // namespace lockstep::detail
