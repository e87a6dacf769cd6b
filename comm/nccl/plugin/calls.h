// Single calls of NCCL in Lockstep's terms.
#pragma once

#include <nccl.h>

#include <functional>

#include <lockstep/comm/nccl/plugin.h>

namespace lockstep::detail::nccl {

/// Throws unless the call named `what` has succeeded or is in progress.
void check(ncclResult_t, const char* what);

/// Runs `calls` between ncclGroupStart and ncclGroupEnd.
void grouped(const std::function<void()>& calls);

/// The operator of a reduction with no factor.
ncclRedOp_t plain_operator(const Operation&);
/// The operator of a sum with a factor, which the caller must destroy.
ncclRedOp_t create_scaled_sum(const Operation&, ncclComm_t);

void issue(const Operation&, ncclRedOp_t, ncclComm_t, cudaStream_t);

}  // namespace lockstep::detail::nccl
