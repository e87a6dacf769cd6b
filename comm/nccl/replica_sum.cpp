#include <lockstep/array/backend/compute.h>
#include <lockstep/comm/nccl/clique.h>
#include <lockstep/comm/nccl/replica_sum.h>

namespace lockstep::detail {

Array sum_across_devices(std::span<const Array> terms, Device home) {
  if (Array sum = try_sum_by_nccl(terms, home); sum.defined()) return sum;
  Array sum = terms[0].to(home);
  for (const Array& term : terms.subspan(1)) {
    map_into("sum_across_devices", sum, functor::Add{}, sum, term.to(home));
  }
  return sum;
}

}  // namespace lockstep::detail
