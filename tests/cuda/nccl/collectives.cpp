// Each of NCCL's operations, as the pieces that leave and arrive.

#include <cuda_host.h>

#include <algorithm>

#include "communicator.h"

namespace nccl_host {
namespace {

class CallBuilder {
 public:
  CallBuilder(std::string name, std::size_t count, ncclDataType_t type, ncclComm_t comm)
      : call_{std::move(name), count, type}, comm_(*comm) {}

  CallBuilder& send(int peer, const void* from, int piece = 0) {
    call_.leaving.push_back({peer, static_cast<const char*>(from) + offset_of(piece)});
    check(peer, call_.leaving.back().from);
    return *this;
  }

  CallBuilder& receive(int peer, void* to, int piece = 0) {
    call_.arriving.push_back({peer, static_cast<char*>(to) + offset_of(piece)});
    check(peer, call_.arriving.back().to);
    return *this;
  }

  CallBuilder& reducing(ncclRedOp_t op) {
    call_.op = op;
    if (op < ncclNumOps) return *this;
    const auto found = comm_.scaled_sums.find(op);
    if (found == comm_.scaled_sums.end() || found->second.type != call_.type) {
      fault_ = "the operator is not for this communicator and type";
    } else {
      call_.op = ncclSum;
      call_.factor = found->second.factor;
    }
    return *this;
  }

  ncclResult_t on(cudaStream_t stream) {
    if (fault_ != nullptr) return refuse(ncclInvalidArgument, fault_);
    return submit(std::move(call_), comm_, stream);
  }

 private:
  std::size_t offset_of(int piece) const { return piece * call_.piece_bytes(); }

  void check(int peer, const void* data) {
    if (peer < 0 || peer >= comm_.ranks) fault_ = "no such rank";
    if (!cuda_host::is_device_memory(data, call_.piece_bytes(), comm_.gpu)) {
      fault_ = "a buffer is not on the communicator's GPU";
    }
  }

  Exchange call_;
  ncclComm& comm_;
  const char* fault_ = nullptr;
};

}  // namespace
}  // namespace nccl_host

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void* scalar, ncclDataType_t type,
                                      ncclScalarResidence_t /*residence*/, ncclComm_t comm) {
  if (comm->state != ncclSuccess)
    return nccl_host::refuse(ncclInvalidArgument, "the last call is not over");
  if (type != ncclFloat32 && type != ncclFloat64)
    return nccl_host::refuse(ncclInvalidArgument, "not a float");
  *op = static_cast<ncclRedOp_t>(comm->next_op++);
  comm->scaled_sums[*op] = {
      type, type == ncclFloat32 ? *static_cast<float*>(scalar) : *static_cast<double*>(scalar)};
  return ncclSuccess;
}

ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm) {
  return comm->scaled_sums.erase(op) == 1
             ? ncclSuccess
             : nccl_host::refuse(ncclInvalidArgument, "no such operator");
}

ncclResult_t ncclAllReduce(const void* from, void* to, std::size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  nccl_host::CallBuilder call("all-reduce", count, type, comm);
  for (int peer = 0; peer < comm->ranks; ++peer) call.send(peer, from).receive(peer, to);
  return call.reducing(op).on(stream);
}

ncclResult_t ncclReduce(const void* from, void* to, std::size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  nccl_host::CallBuilder call("reduce", count, type, comm);
  for (int peer = 0; peer < comm->ranks && comm->rank == root; ++peer) call.receive(peer, to);
  return call.send(root, from).reducing(op).on(stream);
}

ncclResult_t ncclReduceScatter(const void* from, void* to, std::size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  nccl_host::CallBuilder call("reduce-scatter", count, type, comm);
  for (int peer = 0; peer < comm->ranks; ++peer) call.send(peer, from, peer).receive(peer, to);
  return call.reducing(op).on(stream);
}

ncclResult_t ncclBroadcast(const void* from, void* to, std::size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream) {
  nccl_host::CallBuilder call("broadcast", count, type, comm);
  for (int peer = 0; peer < comm->ranks && comm->rank == root; ++peer) call.send(peer, from);
  return call.receive(root, to).on(stream);
}

ncclResult_t ncclAllGather(const void* from, void* to, std::size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  nccl_host::CallBuilder call("all-gather", count, type, comm);
  for (int peer = 0; peer < comm->ranks; ++peer) call.send(peer, from).receive(peer, to, peer);
  return call.on(stream);
}

ncclResult_t ncclSend(const void* from, std::size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return nccl_host::CallBuilder("transfer", count, type, comm).send(peer, from).on(stream);
}

ncclResult_t ncclRecv(void* to, std::size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return nccl_host::CallBuilder("transfer", count, type, comm).receive(peer, to).on(stream);
}
