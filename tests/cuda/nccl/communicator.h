#pragma once

#include <nccl.h>

#include <atomic>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "exchange.h"
#include "mailbox.h"

/// One rank of a communicator.
struct ncclComm : std::enable_shared_from_this<ncclComm> {
  struct ScaledSum {
    ncclDataType_t type;
    double factor;
  };

  ncclComm(const std::string& name, int rank_count, int own_rank, int device)
      : id(name),
        ranks(rank_count),
        rank(own_rank),
        gpu(device),
        mailbox(name, rank_count, own_rank) {}

  std::string id;
  int ranks;
  int rank;
  int gpu;
  nccl_host::Mailbox mailbox;
  std::map<ncclRedOp_t, ScaledSum> scaled_sums;
  int next_op = ncclNumOps;

  ncclResult_t state = ncclInProgress;
  std::vector<nccl_host::Mailbox::Ticket> greetings;  ///< Those that have yet to come.
  std::vector<nccl_host::Exchange> unlaunched;        ///< The calls of the latest group.
  cudaStream_t stream = nullptr;
  int groups = 0;
  int polls_until_launch = 0;

  std::atomic<int> in_flight = 0;
  std::atomic<bool> aborted = false;
};

namespace nccl_host {

/// Keeps the reason for ncclGetLastError.
ncclResult_t refuse(ncclResult_t, const std::string& reason);
/// Adds a call to this thread's group, or makes it a group of its own.
ncclResult_t submit(Exchange, ncclComm&, cudaStream_t);

}  // namespace nccl_host
