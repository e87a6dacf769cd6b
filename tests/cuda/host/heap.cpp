// Device and pinned memory: poisoned when fresh, fenced while live, and watched once freed.

#include "heap.h"

#include <cuda_host.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <map>
#include <new>

#include "devices.h"
#include "errors.h"
#include "queue.h"

namespace cuda_host {
namespace {

constexpr std::size_t fence_bytes = 256;
constexpr std::align_val_t cuda_alignment{256};
constexpr std::size_t quarantine_capacity = std::size_t{64} << 20;

bool is_poison(const unsigned char* data, std::size_t bytes) {
  return std::all_of(data, data + bytes, [](unsigned char byte) { return byte == poison; });
}

struct Allocation {
  struct Release {
    void operator()(unsigned char* block) const { operator delete(block, cuda_alignment); }
  };

  unsigned char* data() const { return start.get() + fence_bytes; }
  std::size_t fenced_bytes() const { return bytes + 2 * fence_bytes; }

  std::unique_ptr<unsigned char, Release> start;
  std::size_t bytes;
  Place place;
};

class Heap {
 public:
  /// Null if there is no room.
  void* allocate(std::size_t bytes, Place place) {
    if (!is_dry_run() && bytes > device_capacity - used_[place.device]) return nullptr;
    Allocation allocation{nullptr, bytes, place};
    void* start = operator new(allocation.fenced_bytes(), cuda_alignment, std::nothrow);
    if (start == nullptr) return nullptr;
    allocation.start.reset(static_cast<unsigned char*>(start));
    // Pages that are never touched take no memory.
    std::memset(start, poison, is_dry_run() ? fence_bytes : fence_bytes + bytes);
    std::memset(allocation.data() + bytes, poison, fence_bytes);
    used_[place.device] += bytes;
    return allocations_.emplace(address_of(start), std::move(allocation)).first->second.data();
  }

  /// False unless allocate() returned `data` for that kind of place.
  bool free(void* data, Place::Kind kind) {
    Allocation* allocation = find(data);
    if (allocation == nullptr || allocation->data() != data) return false;
    if (allocation->place.kind != kind) return false;
    if (!is_poison(allocation->start.get(), fence_bytes) ||
        !is_poison(allocation->data() + allocation->bytes, fence_bytes)) {
      fault(fmt::format("something wrote outside an allocation of {} bytes", allocation->bytes));
    }
    used_[allocation->place.device] -= allocation->bytes;
    quarantine(*allocation);
    return true;
  }

  /// The allocation that has this address inside it or in its fences.
  Allocation* find(const void* data) {
    const auto next = allocations_.upper_bound(address_of(data));
    if (next == allocations_.begin()) return nullptr;
    auto& [start, allocation] = *std::prev(next);
    return address_of(data) - start < allocation.fenced_bytes() ? &allocation : nullptr;
  }

 private:
  static std::uintptr_t address_of(const void* data) {
    return reinterpret_cast<std::uintptr_t>(data);
  }

  void quarantine(Allocation& freed) {
    std::memset(freed.data(), poison, freed.bytes);
    freed.place = {Place::Kind::freed};
    quarantined_.push_back(&freed);
    quarantined_bytes_ += freed.fenced_bytes();
    while (quarantined_bytes_ > quarantine_capacity) {
      const Allocation& oldest = *quarantined_.front();
      if (!is_poison(oldest.data(), oldest.bytes)) fault("something wrote to freed memory");
      quarantined_bytes_ -= oldest.fenced_bytes();
      quarantined_.pop_front();
      allocations_.erase(address_of(oldest.start.get()));
    }
  }

  std::map<std::uintptr_t, Allocation> allocations_;
  std::map<int, std::size_t> used_;
  std::deque<Allocation*> quarantined_;
  std::size_t quarantined_bytes_ = 0;
};

cudaError_t allocate_in(Place place, void** data, std::size_t bytes) {
  const auto lock = lock_devices();
  *data = bytes > 0 ? immortal<Heap>().allocate(bytes, place) : nullptr;
  return *data != nullptr || bytes == 0 ? cudaSuccess : record_error(cudaErrorMemoryAllocation);
}

cudaError_t free_from(Place::Kind kind, void* data) {
  if (data == nullptr) return cudaSuccess;
  auto lock = lock_devices();
  const Place place = locate(data, 0);
  lock.unlock();
  // Freeing waits for one GPU, and so protects no work of any other.
  Queue::finish_device(place.kind == Place::Kind::device ? place.device : current_device());
  lock.lock();
  if (immortal<Heap>().free(data, kind)) return cudaSuccess;
  return refuse(cudaErrorInvalidValue, "{} is not a live allocation of this kind", data);
}

}  // namespace

Place locate(const void* data, std::size_t bytes) {
  const Allocation* allocation = immortal<Heap>().find(data);
  if (allocation == nullptr) return {Place::Kind::pageable};
  const auto offset =
      static_cast<std::size_t>(static_cast<const unsigned char*>(data) - allocation->data());
  const bool fits = offset <= allocation->bytes && bytes <= allocation->bytes - offset;
  return fits ? allocation->place : Place{Place::Kind::out_of_bounds};
}

bool is_device_memory(const void* data, std::size_t bytes, int device) {
  const auto lock = lock_devices();
  return locate(data, bytes).is_on(device);
}

}  // namespace cuda_host

using namespace cuda_host;

cudaError_t cudaMalloc(void** data, std::size_t bytes) {
  return allocate_in({Place::Kind::device, current_device()}, data, bytes);
}

cudaError_t cudaFree(void* data) { return free_from(Place::Kind::device, data); }

// With unified addressing, all pinned memory is portable and mapped.
cudaError_t cudaHostAlloc(void** data, std::size_t bytes, unsigned flags) {
  if (flags > (cudaHostAllocPortable | cudaHostAllocMapped)) {
    return refuse(cudaErrorInvalidValue, "unknown flags for pinned memory");
  }
  return allocate_in({Place::Kind::pinned}, data, bytes);
}

cudaError_t cudaFreeHost(void* data) { return free_from(Place::Kind::pinned, data); }
