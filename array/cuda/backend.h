#pragma once

#include <mutex>
#include <vector>

#include <lockstep/array/backend/backend.h>
#include <lockstep/array/cuda/kernels.h>
#include <lockstep/array/cuda/queue.h>
#include <lockstep/array/cuda/staging.h>

namespace lockstep::detail::cuda {

/// One of the machine's `count` GPUs.
class CudaBackend final : public Backend {
 public:
  CudaBackend(int index, int count);

  CachingAllocator& allocator() override { return queue_.allocator; }
  const Kernels& kernels() const override { return kernels_; }
  Stream* stream() override { return nullptr; }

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

  Queue queue_;
  CachingAllocator pinned_;
  Staging staging_;
  CudaKernels kernels_;
  std::vector<std::once_flag> linked_;  ///< For each GPU.
};

}  // namespace lockstep::detail::cuda
