#include <utility>

#include <lockstep/array/cuda/backend.h>
#include <lockstep/array/cuda/faults.h>

namespace lockstep::detail::cuda {
namespace {

/// Whoever waits for it learns of the bad indices that kernels have met.
class QueuePoint : public StreamPoint {
 public:
  explicit QueuePoint(const Queue& queue) : StreamPoint(queue.device, queue.stream.get()) {}

  void block_until_reached() const override {
    StreamPoint::block_until_reached();
    collect_faults();
  }
};

/// The end of a copy that one GPU's stream makes into the memory of another.
class Arrival final : public QueuePoint {
 public:
  Arrival(const Queue& sender, const Queue& receiver, Array copy)
      : QueuePoint(sender), receiver_(receiver), copy_(std::move(copy)) {}
  /// Even if nobody receives the copy, its memory must not be reused before it has been written.
  ~Arrival() override {
    const DeviceGuard guard(receiver_.device, std::nothrow);
    cudaStreamWaitEvent(receiver_.stream.get(), get(), 0);
  }

 private:
  const Queue& receiver_;
  Array copy_;
};

}  // namespace

CudaBackend::CudaBackend(int index, int count)
    : queue_(index),
      pinned_(pinned_memory(index)),
      staging_(queue_, pinned_),
      kernels_(queue_, pinned_),
      linked_(count) {}

EventHandle CudaBackend::record() { return std::make_shared<QueuePoint>(queue_); }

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
  return std::make_shared<Arrival>(queue_, receiver.queue_, fresh);
}

/// Where this fails, the driver takes copies through the host, which is only slower.
void CudaBackend::link_to(int peer) const {
  const DeviceGuard guard(queue_.device);
  int possible = 0;
  check(cudaDeviceCanAccessPeer(&possible, queue_.device, peer), "cudaDeviceCanAccessPeer");
  if (possible != 0 && cudaDeviceEnablePeerAccess(peer, 0) != cudaSuccess) cudaGetLastError();
}

Array CudaBackend::borrow(const Array& array, const EventHandle& ready) {
  // On the host, since a wait in the side stream would hold up other threads' copies too.
  wait(ready);
  return staging_.read_now(array);
}

}  // namespace lockstep::detail::cuda
