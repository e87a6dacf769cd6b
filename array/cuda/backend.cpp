// The host's side of a GPU: its memory, its copies and events, and the plugin's entry point.
#include <atomic>
#include <cstring>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include <lockstep/array/array.h>
#include <lockstep/array/backend/backend.h>
#include <lockstep/array/backend/gpu_loader.h>
#include <lockstep/array/core/event.h>
#include <lockstep/array/core/format.h>
#include <lockstep/array/cuda/kernels.h>
#include <lockstep/base/fail.h>
#include <lockstep/base/scoped.h>

namespace lockstep::detail::cuda {
namespace {

/// Running out is no failure yet: the allocator empties its cache and asks again.
bool was_granted(cudaError_t status, std::string_view call) {
  if (status == cudaErrorMemoryAllocation) {
    cudaGetLastError();  // Clears the error, which cuBLAS would report as its own.
    return false;
  }
  check(status, call);
  return true;
}

}  // namespace

SystemMemory device_memory(int device, cudaStream_t stream) {
  const auto acquire = [=](std::size_t bytes) {
    const DeviceGuard guard(device);
    void* block = nullptr;
    return was_granted(cudaMalloc(&block, bytes), "cudaMalloc") ? block : nullptr;
  };
  const auto release = [=](void* block, std::size_t /*bytes*/) {
    const DeviceGuard guard(device, std::nothrow);
    cudaStreamSynchronize(stream);  // cudaFree may wait by itself, but does not promise to.
    cudaFree(block);
  };
  return {acquire, release};
}

SystemMemory pinned_memory(int device) {
  const auto acquire = [=](std::size_t bytes) {
    const DeviceGuard guard(device);
    void* block = nullptr;
    const unsigned flags = cudaHostAllocPortable | cudaHostAllocMapped;
    return was_granted(cudaHostAlloc(&block, bytes, flags), "cudaHostAlloc") ? block : nullptr;
  };
  const auto release = [=](void* block, std::size_t /*bytes*/) {
    const DeviceGuard guard(device, std::nothrow);
    cudaFreeHost(block);
  };
  return {acquire, release};
}

namespace {

struct Watched {
  std::mutex mutex;
  std::vector<std::shared_ptr<void>> faults;
};

Watched& watched() {
  static Immortal<Watched> instance;
  return instance.value;
}

}  // namespace

IndexFault* watched_fault(CachingAllocator& pinned) {
  const std::scoped_lock lock(watched().mutex);
  const auto& memory = watched().faults.emplace_back(pinned.allocate(sizeof(IndexFault)));
  return std::construct_at(static_cast<IndexFault*>(memory.get()));
}

void collect_faults() {
  const std::scoped_lock lock(watched().mutex);
  for (const auto& memory : watched().faults) {
    IndexFault& fault = *static_cast<IndexFault*>(memory.get());
    const std::atomic_ref state(fault.state);
    if (state.load() != IndexFault::written) continue;
    defer_failure(std::make_exception_ptr(
        Error(fmt::format("{}: index {} is out of range for a dimension of size {}", fault.op,
                          fault.index, fault.size))));
    state.store(IndexFault::clear);
  }
}

/// Copies between the host and one GPU. They pass through pinned memory, since a copy from any
/// other kind may wait for the stream. Any thread may call it.
class Staging {
 public:
  Staging(Queue& queue, CachingAllocator& pinned)
      : queue_(queue), pinned_(pinned), side_stream_(queue.device) {}

  /// Copies in the compute stream's order. It blocks only when the host is very far ahead of the
  /// GPU.
  void upload(const Array& host, const Array& fresh);

  // These use the side stream, so the compute stream must be done with the array. Both block until
  // they are done.
  Array read_now(const Array&);
  void write_now(const Array& host, const Array&);

 private:
  struct Upload {
    std::shared_ptr<void> memory;
    std::size_t bytes;
    EventHandle end;
  };

  void retire_uploads();
  void copy_now(const Array& source, const Array& destination, cudaMemcpyKind);

  Queue& queue_;
  CachingAllocator& pinned_;
  OwnedStream side_stream_;
  std::mutex mutex_;
  std::deque<Upload> uploads_;  ///< Those that may be in flight, oldest first.
  std::size_t uploading_bytes_ = 0;
};

void Staging::upload(const Array& host, const Array& fresh) {
  const std::scoped_lock lock(mutex_);
  retire_uploads();
  const std::size_t bytes = host.nbytes();
  std::shared_ptr<void> memory = pinned_.allocate(bytes);
  std::memcpy(memory.get(), host.data(), bytes);

  const DeviceGuard guard(queue_.device);
  check(cudaMemcpyAsync(fresh.data(), memory.get(), bytes, cudaMemcpyHostToDevice,
                        queue_.stream.get()),
        "cudaMemcpyAsync");
  uploads_.push_back({std::move(memory), bytes, record_event(queue_.device, queue_.stream.get())});
  uploading_bytes_ += bytes;
}

void Staging::retire_uploads() {
  // A program that never reads a result would otherwise pin its whole data set.
  constexpr std::size_t most_bytes = std::size_t{1} << 30;
  while (!uploads_.empty()) {
    const Upload& oldest = uploads_.front();
    if (uploading_bytes_ > most_bytes) {
      oldest.end->block_until_reached();
    } else if (!oldest.end->is_reached()) {
      return;
    }
    uploading_bytes_ -= oldest.bytes;
    uploads_.pop_front();
  }
}

Array Staging::read_now(const Array& array) {
  const std::shared_ptr<void> memory = pinned_.allocate(array.nbytes());
  Array host = Array::wrap(memory.get(), array.shape(), array.dtype(), memory);
  copy_now(array, host, cudaMemcpyDeviceToHost);
  return host;
}

void Staging::write_now(const Array& host, const Array& array) {
  copy_now(host, array, cudaMemcpyHostToDevice);
}

void Staging::copy_now(const Array& source, const Array& destination, cudaMemcpyKind kind) {
  const DeviceGuard guard(queue_.device);
  check(
      cudaMemcpyAsync(destination.data(), source.data(), source.nbytes(), kind, side_stream_.get()),
      "cudaMemcpyAsync");
  check(cudaStreamSynchronize(side_stream_.get()), "cudaStreamSynchronize");
}

/// One of the machine's `count` GPUs.
class CudaBackend final : public Backend {
 public:
  CudaBackend(int index, int count);

  CachingAllocator& allocator() override { return queue_.allocator; }
  const Kernels& kernels() const override { return kernels_; }
  Stream* stream() override { return nullptr; }
  Profiler* profiler() override { return queue_.profiler.get(); }

  EventHandle record() override;
  void wait_for(const EventHandle&) override;

  void upload(const Array& host, const Array& fresh) override { staging_.upload(host, fresh); }
  EventHandle send(const Array& source, const Array& fresh) override;
  Array borrow(const Array&, const EventHandle& ready) override;
  void give_back(const Array& borrowed, const Array& array) override {
    staging_.write_now(borrowed, array);
  }

 private:
  void link_to(int peer) const;

  CachingAllocator pinned_;
  Queue queue_;
  Staging staging_;
  CudaKernels kernels_;
  std::vector<std::once_flag> linked_;  ///< Whether peer access to each GPU was tried.
};

namespace {

/// An event on the compute stream. Waiting for it collects the index errors of kernels.
class QueueEvent : public StreamEvent {
 public:
  explicit QueueEvent(const Queue& queue)
      : StreamEvent(queue.device, queue.stream.get()), profiler_(queue.profiler.get()) {}

  void block_until_reached() const override {
    StreamEvent::block_until_reached();
    collect_faults();
    if (profiler_ != nullptr) profiler_->write_finished();
  }

 private:
  EventProfiler* profiler_;
};

/// The end of a copy that one GPU's stream makes into the memory of another.
class PeerCopyEvent final : public QueueEvent {
 public:
  PeerCopyEvent(const Queue& sender, const Queue& receiver, Array copy)
      : QueueEvent(sender), receiver_(receiver), copy_(std::move(copy)) {}
  /// Even if nobody receives the copy, its memory must not be reused before it has been written.
  ~PeerCopyEvent() override {
    const DeviceGuard guard(receiver_.device, std::nothrow);
    cudaStreamWaitEvent(receiver_.stream.get(), get(), 0);
  }

 private:
  const Queue& receiver_;
  Array copy_;
};

}  // namespace

CudaBackend::CudaBackend(int index, int count)
    : pinned_(pinned_memory(index)),
      queue_(index, pinned_),
      staging_(queue_, pinned_),
      kernels_(queue_),
      linked_(count) {
  op_kernels().takes_16_bit = {OpFamily::attention, OpFamily::batch_norm, OpFamily::convolution,
                               OpFamily::cross_entropy};
  op_kernels().has_widening_gemm = true;
  op_kernels().workspace_elements = workspace_elements;
  for (const auto offer : offers) offer(op_kernels(), queue_);
}

EventHandle CudaBackend::record() { return std::make_shared<QueueEvent>(queue_); }

void CudaBackend::wait_for(const EventHandle& event) {
  const DeviceGuard guard(queue_.device);
  wait_on_stream(queue_.stream.get(), event);
}

EventHandle CudaBackend::send(const Array& source, const Array& fresh) {
  const int peer = fresh.device().index();
  auto& receiver = static_cast<CudaBackend&>(gpu_backend(peer));
  std::call_once(linked_[peer], [&] { link_to(peer); });
  // The memory is new only in the receiver's order: its earlier work may still be using it.
  wait_for(receiver.record());

  const DeviceGuard guard(queue_.device);
  check(cudaMemcpyPeerAsync(fresh.data(), peer, source.data(), queue_.device, source.nbytes(),
                            queue_.stream.get()),
        "cudaMemcpyPeerAsync");
  return std::make_shared<PeerCopyEvent>(queue_, receiver.queue_, fresh);
}

/// Enables peer access. Where that fails, the driver takes copies through the host, which is only
/// slower.
void CudaBackend::link_to(int peer) const {
  const DeviceGuard guard(queue_.device);
  int possible = 0;
  check(cudaDeviceCanAccessPeer(&possible, queue_.device, peer), "cudaDeviceCanAccessPeer");
  if (possible != 0 && cudaDeviceEnablePeerAccess(peer, 0) != cudaSuccess) cudaGetLastError();
}

Array CudaBackend::borrow(const Array& array, const EventHandle& ready) {
  // The host waits, since a wait in the side stream would hold up other threads' copies too.
  wait(ready);
  return staging_.read_now(array);
}

namespace {

int count_gpus() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaErrorInsufficientDriver) {
    fail("this machine has no NVIDIA driver, or one too old for the CUDA that Lockstep uses");
  }
  if (status == cudaErrorNoDevice || (status == cudaSuccess && count == 0)) {
    fail("the NVIDIA driver finds no GPU; see nvidia-smi and CUDA_VISIBLE_DEVICES");
  }
  check(status, "the NVIDIA driver does not start");
  return count;
}

class VisibleGpus final : public Gpus {
 public:
  int count() const override { return count_; }

  Backend& backend(int index) override {
    // Not std::call_once: starting can fail, and that may hang the next caller after a throw.
    const std::scoped_lock lock(mutex_);
    std::optional<CudaBackend>& backend = backends_.at(index);
    return backend ? *backend : backend.emplace(index, count_);
  }

 private:
  int count_ = count_gpus();
  std::mutex mutex_;
  std::vector<std::optional<CudaBackend>> backends_ =
      std::vector<std::optional<CudaBackend>>(count_);
};

}  // namespace

[[gnu::visibility("default")]] Gpus* lockstep_cuda_gpus() {
  // Arrays may outlive main(), and the driver takes everything back when the process ends.
  static Immortal<VisibleGpus> gpus;
  return &gpus.value;
}

}  // namespace lockstep::detail::cuda
