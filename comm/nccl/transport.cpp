// Collectives by NCCL. Each call becomes a list of operations, which run as one grouped call on the
// communicator's own stream, ordered by events:
//
// 1. The ranks vote that each process has its NCCL lock. The kernels of two communicators can
//    deadlock if ranks start them in different orders, so a process has one at work at a time.
// 2. Each enqueues the operations. After the vote they need nothing more of any host, so the
// buckets
//    of a step, but for the last, return here and stay in flight.
// 3. The host polls until the stream has drained, so that the wait can be aborted.
// 4. A barrier follows, so that no rank aborts a communicator that still sends.
//
// The event that a call returns is pending only for the copy back into an array that had to be
// packed or widened.

#include <algorithm>
#include <array>
#include <atomic>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include <lockstep/base/environment.h>
#include <lockstep/base/fail.h>
#include <lockstep/base/hash.h>
#include <lockstep/comm/nccl/plugin.h>
#include <lockstep/comm/nccl/replica_sum.h>
#include <lockstep/comm/nccl/transport.h>

namespace lockstep::detail {
namespace {

using nccl::Operation;

/// The right to start NCCL's work in this process. Making one does not wait, so it may fail: while
/// another is held, or while work that another owner left in flight has not ended.
class NcclLock {
 public:
  explicit NcclLock(const void* owner) {
    const std::scoped_lock guard(mutex);
    held_ = !is_taken && (last_owner == owner || !last_end || last_end->is_reached());
    if (!held_) return;
    is_taken = true;
    if (std::exchange(last_owner, owner) != owner) last_end = nullptr;
  }
  NcclLock(const NcclLock&) = delete;
  NcclLock& operator=(const NcclLock&) = delete;
  ~NcclLock() {
    const std::scoped_lock guard(mutex);
    if (held_) is_taken = false;
  }

  bool is_held() const { return held_; }

  /// For the holder: keeps other owners out until `end`.
  static void keep_until(EventHandle end) {
    const std::scoped_lock guard(mutex);
    last_end = std::move(end);
  }

  /// For an owner whose work has ended, or is being aborted.
  static void release_for(const void* owner) {
    const std::scoped_lock guard(mutex);
    if (last_owner == owner) last_end = nullptr;
  }

 private:
  static inline std::mutex mutex;
  static inline bool is_taken = false;
  static inline const void* last_owner = nullptr;
  static inline EventHandle last_end;
  bool held_ = false;
};

/// Whether every rank says yes. It is a dissemination barrier, so no rank returns before all have
/// come.
bool is_unanimous(Link& link, bool yes) {
  for (int distance = 1; distance < link.size(); distance *= 2) {
    const Message heard{(link.rank() - distance + link.size()) % link.size(), pack(false)};
    link.exchange(std::array{Message{(link.rank() + distance) % link.size(), pack(yes)}},
                  {&heard, 1});
    yes = yes && unpack<bool>(heard.array);
  }
  return yes;
}

/// Whether the segment is on a GPU, and NCCL would give it the result that the host would.
bool suits_nccl(const Segment& segment) {
  const bool compares = segment.op == ReduceOp::min || segment.op == ReduceOp::max;
  const bool would_drop_nan = compares && is_floating(segment.array.dtype());
  return segment.array.device().kind() == Device::Kind::cuda && !would_drop_nan &&
         !segment.travels_as;
}

bool suits_nccl_on(int gpu, const Segment& segment) {
  return suits_nccl(segment) && segment.array.device().index() == gpu;
}

/// A payload's values on its own GPU, contiguous and of some dtype. Unless the array is so already,
/// this takes kernels, which follow all the GPU's work so far.
class DeviceCopy {
 public:
  DeviceCopy(const Payload& payload, Dtype dtype) : array_(payload.array), packed_(payload) {
    if (array_.is_contiguous() && array_.dtype() == dtype) return;
    packed_.array = Array::empty(array_.shape(), dtype, array_.device());
    packed_.array.copy_(array_);
    packed_.ready = record_beside(array_);
  }

  const Array& values() const { return packed_.array; }
  const EventHandle& ready() const { return packed_.ready; }

  bool is_the_array() const { return values().shares_memory_with(array_); }

  /// Enqueues the copy of values() into the array, and returns its event. Null if none is needed.
  EventHandle write_back() const {
    if (is_the_array()) return nullptr;
    array_.copy_(values());
    return record_beside(array_);
  }

 private:
  Array array_;
  Payload packed_;
};

/// Widens 16-bit floats, since NCCL would round each partial sum of them.
DeviceCopy copy_for_arithmetic(const Array& array, const EventHandle& ready) {
  return {{array, ready}, size_of(array.dtype()) == 2 ? Dtype::float32 : array.dtype()};
}

class NcclTransport final : public Transport {
 public:
  NcclTransport(Link& link, Transport& host, int gpu) : link_(link), host_(host), gpu_(gpu) {
    const nccl::Library& library = nccl::library();
    const nccl::UniqueId id =
        all_gather_values(link, link.rank() == 0 ? library.make_id() : nccl::UniqueId{}).front();
    under_lock([&] {
      communicator_.reset(library.connect(id, link.size(), link.rank(), {&gpu, 1}).release());
    });
  }

  NcclTransport(const NcclTransport&) = delete;
  NcclTransport& operator=(const NcclTransport&) = delete;
  ~NcclTransport() override { NcclLock::release_for(this); }

  Device buffer_device(Device /*home*/) const override { return fmt::format("cuda:{}", gpu_); }

  Payload stage(const Payload& payload) const override {
    const DeviceCopy packed(payload, payload.array.dtype());
    return {packed.values(), packed.ready()};
  }

  // What a rank sends to itself goes through NCCL too, which keeps it off the GPU's own stream.
  EventHandle send_receive(const MessageBatch& batch, const EventHandle& ready) override {
    run(operations_of(batch, ready));
    return nullptr;
  }

  // ncclAllGather takes only parts of one length.
  EventHandle all_gather(std::span<const GatherBuffers> all, const EventHandle& ready) override {
    if (std::ranges::all_of(all, are_equal, &GatherBuffers::sizes)) {
      std::vector<Operation> operations;
      for (const auto& [own, joined, sizes] : all) {
        operations.push_back({Operation::Kind::all_gather, own, joined, ready});
      }
      run(std::move(operations));
      return nullptr;
    }
    return send_receive(direct_all_gather(all, link_.rank()), ready);
  }

  EventHandle broadcast(const Payload& payload, int root) override {
    const DeviceCopy packed(payload, payload.array.dtype());
    run({{Operation::Kind::broadcast, packed.values(), packed.values(), packed.ready(), root}});
    return link_.rank() != root ? packed.write_back() : nullptr;
  }

  EventHandle all_reduce(std::span<const Segment> segments, const Agreement& agreement) override {
    std::vector<Segment> for_host;
    for (const Segment& segment : segments) {
      if (!suits_nccl_on(gpu_, segment)) for_host.push_back(segment);
    }
    wait(host_.all_reduce(for_host, agreement));

    std::vector<DeviceCopy> copies;
    std::vector<Operation> operations;
    for (const Segment& segment : segments) {
      if (!suits_nccl_on(gpu_, segment)) continue;
      copies.push_back(copy_for_arithmetic(segment.array, segment.ready));
      operations.push_back(
          in_place(Operation::Kind::all_reduce, copies.back(), segment, agreement));
    }
    if (std::ranges::all_of(segments, &Segment::may_stay_in_flight) &&
        std::ranges::all_of(copies, &DeviceCopy::is_the_array)) {
      leave_in_flight(std::move(operations));
      return nullptr;
    }
    run(std::move(operations));
    EventHandle last;
    for (const DeviceCopy& copy : copies) {
      if (EventHandle written = copy.write_back()) last = std::move(written);
    }
    return last;
  }

  EventHandle reduce(const Segment& segment, int root, const Agreement& agreement) override {
    const DeviceCopy terms = copy_for_arithmetic(segment.array, segment.ready);
    Operation operation = in_place(Operation::Kind::reduce, terms, segment, agreement);
    operation.peer = root;
    if (link_.rank() != root) operation.destination = {};
    run({operation});
    return link_.rank() == root ? terms.write_back() : nullptr;
  }

  // ncclReduceScatter takes only parts of one length. Otherwise each part is an ncclReduce.
  EventHandle reduce_scatter(const Segment& segment, const Group::Sizes& sizes, const Array& result,
                             const Agreement& agreement) override {
    // The result comes first, so that the event of the terms covers its memory too.
    const DeviceCopy sums = copy_for_arithmetic(result, segment.ready);
    const DeviceCopy terms = copy_for_arithmetic(segment.array, segment.ready);
    Operation whole = in_place(Operation::Kind::reduce_scatter, terms, segment, agreement);
    whole.destination = sums.values();
    if (are_equal(sizes)) {
      run({whole});
      return sums.write_back();
    }
    const std::vector<Array> parts = split_rows(whole.source, sizes);
    std::vector<Operation> operations(parts.size(), whole);
    for (int owner = 0; owner < link_.size(); ++owner) {
      operations[owner].kind = Operation::Kind::reduce;
      operations[owner].source = parts[owner];
      operations[owner].peer = owner;
      if (owner != link_.rank()) operations[owner].destination = {};
    }
    run(std::move(operations));
    return sums.write_back();
  }

 private:
  static bool are_equal(const Group::Sizes& sizes) {
    return std::ranges::min(sizes) == std::ranges::max(sizes);
  }

  static std::vector<Operation> operations_of(const MessageBatch& batch, const EventHandle& ready) {
    std::vector<Operation> operations;
    operations.reserve(batch.sends.size() + batch.receives.size());
    for (const auto& [peer, array] : batch.sends) {
      operations.push_back({Operation::Kind::send, array, {}, ready, peer});
    }
    for (const auto& [peer, array] : batch.receives) {
      operations.push_back({Operation::Kind::receive, {}, array, ready, peer});
    }
    return operations;
  }

  /// A mean or a weighted sum becomes a pre-multiplied sum (ncclRedOpCreatePreMulSum).
  Operation in_place(Operation::Kind kind, const DeviceCopy& terms, const Segment& segment,
                     const Agreement& agreement) const {
    Operation operation{.kind = kind,
                        .source = terms.values(),
                        .destination = terms.values(),
                        .ready = terms.ready(),
                        .op = segment.op};
    if (segment.weighted || segment.op == ReduceOp::mean) {
      const double scale = segment.weighted ? agreement.own_weight.scale : 1;
      operation.factor = scale / divisor_of(segment, agreement, link_.size());
    }
    return operation;
  }

  /// Returns when the operations have run on every rank.
  void run(std::vector<Operation> operations) {
    const EventHandle ready = operations.empty() ? nullptr : operations.back().ready;
    under_lock([&] { communicator_->start(std::move(operations)); });
    wait(ready);  // It has long been reached, but a kernel before it may have failed.
  }

  void leave_in_flight(std::vector<Operation> operations) {
    std::optional<NcclLock> lock;
    lock_on_all_ranks(lock);
    communicator_->start(std::move(operations));
    EventHandle end;
    link_.wait_until([&] {
      end = communicator_->try_to_record();
      return end != nullptr;
    });
    NcclLock::keep_until(end);
  }

  /// Holds the lock until what `start` begins has ended, and all that was in flight before.
  void under_lock(const std::function<void()>& start) {
    std::optional<NcclLock> lock;
    lock_on_all_ranks(lock);
    start();
    link_.wait_until([&] { return communicator_->is_idle(); });
    NcclLock::release_for(this);
    is_unanimous(link_, true);
  }

  void lock_on_all_ranks(std::optional<NcclLock>& lock) {
    // A rank that kept its lock while it waited for another's could block that one's owner.
    link_.wait_until([&] {
      if (!is_unanimous(link_, lock.emplace(this).is_held())) lock.reset();
      return lock.has_value();
    });
  }

  Link& link_;
  Transport& host_;
  int gpu_;
  ReplicaSumBan ban_;
  nccl::CommunicatorHandle communicator_;
};

/// What a rank tells the others before they connect.
struct Candidate {
  nccl::GpuUuid gpu{};
  std::size_t host_id = 0;  ///< A hash of NCCL_HOSTID, by which ranks can pose as separate hosts.
  std::array<char, 256> obstacle{};  ///< Why it cannot use NCCL, or empty.
};

Candidate candidate_for(int gpu, bool enabled) {
  Candidate candidate;
  try {
    if (!enabled) fail("LOCKSTEP_NCCL is 0");
    candidate.gpu = nccl::library().uuid_of(gpu);
    candidate.host_id = std::hash<std::string>()(environment_text("NCCL_HOSTID").value_or(""));
  } catch (const Error& reason) {
    std::string_view(reason.what()).copy(candidate.obstacle.data(), candidate.obstacle.size() - 1);
  }
  return candidate;
}

std::optional<std::string> find_obstacle(const Link& link, std::span<const Candidate> candidates) {
  std::map<std::pair<std::size_t, nccl::GpuUuid>, int> users;
  for (int rank = 0; rank < link.size(); ++rank) {
    const Candidate& candidate = candidates[rank];
    if (candidate.obstacle.front() != '\0') {
      return fmt::format("{} has no NCCL ({})", link.name_of(rank), candidate.obstacle.data());
    }
    const int first = users.try_emplace({candidate.host_id, candidate.gpu}, rank).first->second;
    if (first != rank) {
      return fmt::format("{} and {} share a GPU, which NCCL does not allow", link.name_of(first),
                         link.name_of(rank));
    }
  }
  return std::nullopt;
}

/// Every rank calls this, so that all know the warning has been given, whichever group is next.
void warn_once_of_staging(const Link& link, const std::string& obstacle) {
  static std::atomic<bool> warned = false;
  if (warned.exchange(true) || link.rank() != 0) return;
  warn(fmt::format("{}, so collectives on GPUs take a slower path through the host", obstacle));
}

}  // namespace

// A communicator has one GPU of each rank: that of the first segment that suits NCCL.
void describe_gpu_segments(CallDescriptor& descriptor, std::span<const Segment> segments) {
  for (const Segment& segment : segments) {
    if (!descriptor.gpu && suits_nccl(segment)) descriptor.gpu = segment.array.device().index();
    const bool is_carried = descriptor.gpu && suits_nccl_on(*descriptor.gpu, segment);
    descriptor.gpu_segments = digest_with(descriptor.gpu_segments, is_carried ? 1 : 0);
  }
}

std::unique_ptr<Transport> connect_nccl(Link& link, Transport& host, int gpu) {
  const Candidate own = candidate_for(gpu, link.options().use_nccl);
  if (const auto obstacle = find_obstacle(link, all_gather_values(link, own))) {
    warn_once_of_staging(link, *obstacle);
    return nullptr;
  }
  return std::make_unique<NcclTransport>(link, host, gpu);
}

}  // namespace lockstep::detail
