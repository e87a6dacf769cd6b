// Communicators and groups: when a call may be made, and when it reaches its stream.

#include "communicator.h"

#include <cuda_host.h>
#include <nccl_host.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <mutex>
#include <random>
#include <set>
#include <thread>
#include <utility>

namespace nccl_host {
namespace {

/// Owns the communicators of this process.
class Registry {
 public:
  static Registry& instance() {
    static auto* const registry = new Registry;  // Aborts may outlive static objects.
    return *registry;
  }

  void add(std::shared_ptr<ncclComm> comm) {
    const std::scoped_lock lock(mutex_);
    all_.push_back(std::move(comm));
  }
  void remove(const ncclComm& comm) {
    const std::scoped_lock lock(mutex_);
    std::erase_if(all_, [&](const auto& each) { return each.get() == &comm; });
  }
  bool any_but(const ncclComm& comm, const std::function<bool(const ncclComm&)>& test) {
    const std::scoped_lock lock(mutex_);
    return std::ranges::any_of(
        all_, [&](const auto& each) { return each.get() != &comm && test(*each); });
  }

 private:
  std::mutex mutex_;
  std::vector<std::shared_ptr<ncclComm>> all_;
};

thread_local std::string last_error;
thread_local int group_depth = 0;
thread_local std::set<ncclComm*> group_members;

bool is_ungrouped_on_several_gpus(const ncclComm& comm) {
  return group_depth == 0 && Registry::instance().any_but(
                                 comm, [&](const ncclComm& other) { return other.id == comm.id; });
}

/// NCCL tells GPUs apart by their host too.
std::string uuid_of(int gpu) {
  cudaDeviceProp properties{};
  cudaGetDeviceProperties(&properties, gpu);
  const char* host = std::getenv("NCCL_HOSTID");
  return std::string(std::begin(properties.uuid.bytes), std::end(properties.uuid.bytes)) +
         (host != nullptr ? host : "");
}

ncclResult_t meet_peers(ncclComm& comm) {
  for (; !comm.greetings.empty(); comm.greetings.pop_back()) {
    const auto uuid = Mailbox::collect(comm.greetings.back());
    if (!uuid) return ncclInProgress;
    if (*uuid == uuid_of(comm.gpu)) return refuse(ncclInvalidUsage, "two ranks on one GPU");
  }
  return ncclSuccess;
}

ncclResult_t launch(ncclComm& comm) {
  const auto is_in_the_way = [&](const ncclComm& other) {
    return other.gpu == comm.gpu && other.in_flight > 0;
  };
  if (Registry::instance().any_but(comm, is_in_the_way)) {
    return refuse(ncclInvalidUsage, "two communicators at work on one GPU");
  }
  ++comm.in_flight;
  auto poll = [owner = comm.shared_from_this(), calls = std::exchange(comm.unlaunched, {}),
               begun = false]() mutable {
    if (owner->aborted) return true;
    if (controls().stalled) return false;
    if (!std::exchange(begun, true)) std::ranges::for_each(calls, &Exchange::begin);
    std::erase_if(calls, [](Exchange& call) { return call.try_to_finish(); });
    if (calls.empty()) --owner->in_flight;
    return calls.empty();
  };
  return cuda_host::enqueue_polled(comm.stream, poll) == cudaSuccess ? ncclSuccess
                                                                     : ncclUnhandledCudaError;
}

}  // namespace

Controls& controls() {
  static Controls instance;
  return instance;
}

ncclResult_t refuse(ncclResult_t result, const std::string& reason) {
  last_error = reason;
  return result;
}

ncclResult_t submit(Exchange call, ncclComm& comm, cudaStream_t stream) {
  if (comm.state != ncclSuccess) return refuse(ncclInvalidArgument, "the last call is not over");
  if (is_ungrouped_on_several_gpus(comm)) return refuse(ncclInvalidUsage, "an ungrouped call");
  if (cuda_host::device_of(stream) != comm.gpu) {
    return refuse(ncclInvalidArgument, "the stream is not on the communicator's GPU");
  }
  ++controls().calls;
  for (auto& piece : call.leaving) piece.ticket = comm.mailbox.next_to(piece.peer);
  for (auto& piece : call.arriving) piece.ticket = comm.mailbox.next_from(piece.peer);
  ncclGroupStart();
  comm.unlaunched.push_back(std::move(call));
  comm.stream = stream;
  group_members.insert(&comm);
  return ncclGroupEnd();
}

}  // namespace nccl_host

const char* ncclGetErrorString(ncclResult_t result) {
  if (result == ncclInvalidArgument) return "invalid argument";
  if (result == ncclInvalidUsage) return "invalid usage";
  return result == ncclRemoteError ? "remote error" : "other result";
}

const char* ncclGetLastError(ncclComm_t /*comm*/) { return nccl_host::last_error.c_str(); }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  std::random_device random;
  *id = {};
  (std::to_string(random()) + "." + std::to_string(random()))
      .copy(id->internal, sizeof id->internal - 1);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  if (config->blocking != 0)
    return nccl_host::refuse(ncclInvalidArgument, "a blocking communicator");
  if (rank < 0 || rank >= ranks) return nccl_host::refuse(ncclInvalidArgument, "no such rank");
  int gpu = 0;
  cudaGetDevice(&gpu);
  const auto made = std::make_shared<ncclComm>(id.internal, ranks, rank, gpu);
  if (nccl_host::is_ungrouped_on_several_gpus(*made))
    return nccl_host::refuse(ncclInvalidUsage, "an ungrouped call");
  for (int peer = 0; peer < ranks; ++peer) {
    if (peer == rank) continue;
    nccl_host::Mailbox::post(made->mailbox.next_to(peer), nccl_host::uuid_of(gpu));
    made->greetings.push_back(made->mailbox.next_from(peer));
  }
  nccl_host::Registry::instance().add(made);
  *comm = made.get();
  return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  if (comm->state == ncclInProgress && comm->unlaunched.empty()) {
    comm->state = nccl_host::meet_peers(*comm);
  } else if (comm->state == ncclInProgress && --comm->polls_until_launch == 0) {
    comm->state = nccl_host::launch(*comm);
  }
  if (nccl_host::controls().network_fails)
    comm->state = nccl_host::refuse(ncclRemoteError, "the network is down");
  *state = comm->state;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  while (nccl_host::controls().abort_hangs)
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  comm->aborted = true;
  comm->mailbox.withdraw();
  nccl_host::Registry::instance().remove(*comm);
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  ++nccl_host::group_depth;
  return ncclSuccess;
}

// Two groups in three are not on their stream yet when this returns.
ncclResult_t ncclGroupEnd() {
  if (nccl_host::group_depth == 0) return nccl_host::refuse(ncclInvalidUsage, "no group is open");
  if (--nccl_host::group_depth > 0) return ncclSuccess;
  ncclResult_t result = ncclSuccess;
  for (ncclComm* comm : std::exchange(nccl_host::group_members, {})) {
    comm->polls_until_launch = 2 * (++comm->groups % 3);
    comm->state = comm->polls_until_launch == 0 ? nccl_host::launch(*comm) : ncclInProgress;
    if (comm->state != ncclSuccess) result = comm->state;
  }
  return result;
}
