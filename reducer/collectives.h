// Collectives that record history. Backward is a collective too, so the result must take part in
// every rank's loss, or in none.
#pragma once

#include <lockstep/autograd/tensor.h>
#include <lockstep/comm/group.h>

namespace lockstep {

/// Every rank's tensor, joined along `dim`. Its backward is a reduce-scatter.
Tensor all_gather(const Tensor&, const Group&, int dim = 0);

/// The sum of every rank's tensor.
Tensor all_reduce(const Tensor&, const Group&);

/// This rank's part of that sum. The parts are as even as they can be, with the longer ones first.
Tensor reduce_scatter(const Tensor&, const Group&, int dim = 0);

/// On `root`, every rank's tensor joined along `dim`. Elsewhere it has length 0 along `dim`.
Tensor gather(const Tensor&, const Group&, int root, int dim = 0);

/// This rank's part of root's tensor. That of the other ranks is ignored, and may be undefined.
Tensor scatter(const Tensor&, const Group&, int root, int dim = 0);

}  // namespace lockstep
