// liblockstep_nccl.so, the only code that calls NCCL. Each rank has a stream of its own, which
// waits for an operation's `ready` event, so that communication overlaps with the GPU's later work.

#include <nccl.h>

#include <algorithm>
#include <bit>
#include <functional>
#include <list>

#include <lockstep/array/core/format.h>
#include <lockstep/array/cuda/api.h>
#include <lockstep/base/scoped.h>
#include <lockstep/comm/nccl/plugin.h>

namespace lockstep::detail::nccl {
namespace {

ncclDataType_t type_for_arithmetic(Dtype dtype) {
  switch (dtype) {
    case Dtype::boolean:
    case Dtype::uint8:
      return ncclUint8;
    case Dtype::int32:
      return ncclInt32;
    case Dtype::int64:
      return ncclInt64;
    case Dtype::float32:
      return ncclFloat32;
    case Dtype::float64:
      return ncclFloat64;
    default:
      fail("NCCL: it would round each partial sum of {}", dtype);
  }
}

void* data_or_null(const Array& array) { return array.defined() ? array.data() : nullptr; }

/// Throws unless the call named `what` has succeeded or is in progress.
void check(ncclResult_t result, const char* what) {
  if (result == ncclSuccess || result == ncclInProgress) return;
  fail<GroupError>("{}: {}: {} (LOCKSTEP_NCCL=0 does without NCCL)", what,
                   ncclGetErrorString(result), ncclGetLastError(nullptr));
}

/// Runs `calls` between ncclGroupStart and ncclGroupEnd.
void grouped(const std::function<void()>& calls) {
  check(ncclGroupStart(), "ncclGroupStart");
  try {
    calls();
  } catch (...) {
    ncclGroupEnd();  // An open group would swallow all the later calls of this thread.
    throw;
  }
  check(ncclGroupEnd(), "ncclGroupEnd");
}

ncclRedOp_t plain_operator(const Operation& operation) {
  if (operation.op == ReduceOp::min) return ncclMin;
  const bool is_or = operation.source.dtype() == Dtype::boolean;
  return operation.op == ReduceOp::max || is_or ? ncclMax : ncclSum;
}

/// The operator of a sum with a factor, which the caller must destroy.
ncclRedOp_t create_scaled_sum(const Operation& operation, ncclComm_t communicator) {
  const Dtype dtype = operation.source.dtype();
  double wide = operation.factor.value_or(1);
  auto narrow = static_cast<float>(wide);
  void* factor = dtype == Dtype::float64 ? static_cast<void*>(&wide) : &narrow;
  ncclRedOp_t op = ncclSum;
  check(ncclRedOpCreatePreMulSum(&op, factor, type_for_arithmetic(dtype), ncclScalarHostImmediate,
                                 communicator),
        "ncclRedOpCreatePreMulSum");
  return op;
}

void issue(const Operation& operation, ncclRedOp_t op, ncclComm_t communicator,
           cudaStream_t stream) {
  const Array& source = operation.source;
  const Array& destination = operation.destination;
  const void* from = data_or_null(source);
  void* to = data_or_null(destination);
  const int peer = operation.peer;
  const auto count_of = [](const Array& array) { return static_cast<std::size_t>(array.numel()); };
  const auto type = [&] { return type_for_arithmetic(source.dtype()); };

  using Kind = Operation::Kind;
  switch (operation.kind) {
    case Kind::all_reduce:
      check(ncclAllReduce(from, to, count_of(source), type(), op, communicator, stream),
            "ncclAllReduce");
      break;
    case Kind::reduce:
      check(ncclReduce(from, to, count_of(source), type(), op, peer, communicator, stream),
            "ncclReduce");
      break;
    case Kind::reduce_scatter:
      check(ncclReduceScatter(from, to, count_of(destination), type(), op, communicator, stream),
            "ncclReduceScatter");
      break;
    case Kind::broadcast:
      check(ncclBroadcast(from, to, source.nbytes(), ncclUint8, peer, communicator, stream),
            "ncclBroadcast");
      break;
    case Kind::all_gather:
      check(ncclAllGather(from, to, source.nbytes(), ncclUint8, communicator, stream),
            "ncclAllGather");
      break;
    case Kind::send:
      check(ncclSend(from, source.nbytes(), ncclUint8, peer, communicator, stream), "ncclSend");
      break;
    case Kind::receive:
      check(ncclRecv(to, destination.nbytes(), ncclUint8, peer, communicator, stream), "ncclRecv");
      break;
  }
}

const Array& leading_array(const Operation& operation) {
  return operation.source.defined() ? operation.source : operation.destination;
}

/// One rank of a communicator.
struct Member {
  explicit Member(int index) : gpu(index), stream(index, cuda::OwnedStream::Priority::high) {}

  /// False while NCCL is still working on the latest call, which may not be on the stream yet.
  bool is_settled() const {
    ncclResult_t state = ncclSuccess;
    check(ncclCommGetAsyncError(handle, &state), "ncclCommGetAsyncError");
    check(state, "NCCL");
    return state == ncclSuccess;
  }

  /// Puts on the stream what must come before the operation, and returns its operator.
  ncclRedOp_t prepare(const Operation& operation) {
    const cuda::DeviceGuard guard(gpu);
    cuda::wait_on_stream(stream.get(), operation.ready);
    if (!operation.factor) return plain_operator(operation);
    if (operation.factor == 0) {
      // The source may hold anything, and 0 times NaN is not 0.
      const Array& source = operation.source;
      cuda::check(cudaMemsetAsync(source.data(), 0, source.nbytes(), stream.get()),
                  "cudaMemsetAsync");
    }
    return scaled_sums.emplace_back(create_scaled_sum(operation, handle));
  }

  const EventHandle& end_of_work() {
    if (!end) end = cuda::record_event(gpu, stream.get());
    return end;
  }
  bool has_drained() { return end_of_work()->is_reached(); }

  void forget_operations() {
    for (const ncclRedOp_t op : scaled_sums)
      check(ncclRedOpDestroy(op, handle), "ncclRedOpDestroy");
    scaled_sums.clear();
    end = nullptr;
  }

  int gpu;
  cuda::OwnedStream stream;
  ncclComm_t handle = nullptr;
  std::vector<ncclRedOp_t> scaled_sums;
  EventHandle end;  ///< Follows the operations in flight.
};

class StreamCommunicator final : public Communicator {
 public:
  explicit StreamCommunicator(std::span<const int> gpus) : members_(gpus.begin(), gpus.end()) {}
  StreamCommunicator(const StreamCommunicator&) = delete;
  StreamCommunicator& operator=(const StreamCommunicator&) = delete;

  // ncclCommDestroy may wait for the other ranks, which a destructor must not.
  ~StreamCommunicator() override {
    // ncclCommAbort ends by selecting the thread's GPU, and so would make a context on GPU 0.
    const cuda::DeviceGuard guard(members_.front().gpu, std::nothrow);
    ncclGroupStart();
    for (const Member& member : members_) {
      if (member.handle != nullptr) ncclCommAbort(member.handle);
    }
    ncclGroupEnd();
    for (const Member& member : members_) cudaStreamSynchronize(member.stream.get());
  }

  void connect(const ncclUniqueId& id, int ranks, int first_rank) {
    grouped([&] {
      int rank = first_rank;
      for (Member& member : members_) {
        const cuda::DeviceGuard guard(member.gpu);
        ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
        config.blocking = 0;
        check(ncclCommInitRankConfig(&member.handle, ranks, id, rank++, &config),
              "ncclCommInitRankConfig");
      }
    });
  }

  void start(std::vector<Operation> operations) override {
    std::erase_if(operations,
                  [](const Operation& each) { return leading_array(each).numel() == 0; });
    in_flight_.insert(in_flight_.end(), operations.begin(), operations.end());
    for (Member& member : members_) member.end = nullptr;
    std::vector<ncclRedOp_t> operators;
    operators.reserve(operations.size());
    for (const Operation& each : operations) operators.push_back(member_for(each).prepare(each));
    grouped([&] {
      for (std::size_t i = 0; i < operations.size(); ++i) {
        const Member& member = member_for(operations[i]);
        const cuda::DeviceGuard guard(member.gpu);
        issue(operations[i], operators[i], member.handle, member.stream.get());
      }
    });
  }

  EventHandle try_to_record() override {
    if (!std::ranges::all_of(members_, &Member::is_settled)) return nullptr;
    return members_.front().end_of_work();
  }

  bool has_work_in_flight() const override { return !in_flight_.empty(); }

  bool is_idle() override {
    if (!std::ranges::all_of(members_, &Member::is_settled)) return false;
    if (in_flight_.empty()) return true;
    if (!std::ranges::all_of(members_, &Member::has_drained)) return false;
    // A kernel that has failed ends too.
    if (!std::ranges::all_of(members_, &Member::is_settled)) return false;
    forget_operations();
    return true;
  }

  bool try_to_hand_over() override {
    if (!std::ranges::all_of(members_, &Member::is_settled)) return false;
    for (const Member& member : members_) {
      cuda::gpu_backend(member.gpu).wait_for(cuda::record_event(member.gpu, member.stream.get()));
    }
    forget_operations();
    return true;
  }

 private:
  void forget_operations() {
    for (Member& member : members_) member.forget_operations();
    in_flight_.clear();
  }

  Member& member_for(const Operation& operation) {
    const Device device = leading_array(operation).device();
    const auto found = std::ranges::find(members_, device.index(), &Member::gpu);
    if (device.kind() != Device::Kind::cuda || found == members_.end()) {
      fail("NCCL: {} is not in the communicator", device);
    }
    return *found;
  }

  std::list<Member> members_;
  std::vector<Operation> in_flight_;
};

class LinkedLibrary final : public Library {
 public:
  GpuUuid uuid_of(int gpu) const override {
    cudaDeviceProp properties{};
    cuda::check(cudaGetDeviceProperties(&properties, gpu), "cudaGetDeviceProperties");
    return std::bit_cast<GpuUuid>(properties.uuid);
  }

  UniqueId make_id() const override {
    ncclUniqueId id{};
    check(ncclGetUniqueId(&id), "ncclGetUniqueId");
    return std::bit_cast<UniqueId>(id);
  }

  std::unique_ptr<Communicator> connect(const UniqueId& id, int ranks, int first_rank,
                                        std::span<const int> gpus) const override {
    auto communicator = std::make_unique<StreamCommunicator>(gpus);
    communicator->connect(std::bit_cast<ncclUniqueId>(id), ranks, first_rank);
    return communicator;
  }
};

}  // namespace

const Library* lockstep_nccl_library() {
  static const Immortal<LinkedLibrary> library;
  return &library.value;
}

}  // namespace lockstep::detail::nccl
