#include <cstring>
#include <utility>

#include <lockstep/array/cuda/staging.h>

namespace lockstep::detail::cuda {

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

}  // namespace lockstep::detail::cuda
