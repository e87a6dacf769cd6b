#include <lockstep/array/core/format.h>
#include <lockstep/comm/nccl/plugin/calls.h>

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

}  // namespace

void check(ncclResult_t result, const char* what) {
  if (result == ncclSuccess || result == ncclInProgress) return;
  fail<GroupError>("{}: {}: {} (LOCKSTEP_NCCL=0 does without NCCL)", what,
                   ncclGetErrorString(result), ncclGetLastError(nullptr));
}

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

}  // namespace lockstep::detail::nccl
