#include <sys/mman.h>

#include <cstdlib>

#include <lockstep/array/cpu/backend.h>
#include <lockstep/array/scoped.h>

namespace lockstep::detail::cpu {
namespace {

constexpr std::size_t cache_line = 64;
constexpr std::size_t huge_page = std::size_t{2} << 20;

void* acquire(std::size_t bytes) {
  const bool large = bytes >= huge_page;
  void* block = nullptr;
  if (posix_memalign(&block, large ? huge_page : cache_line, bytes) != 0) return nullptr;
  // GEMM walks across rows, and so misses the TLB on nearly every small page.
  if (large) madvise(block, bytes, MADV_HUGEPAGE);
  return block;
}

void release(void* block, std::size_t /*bytes*/) { std::free(block); }

class HostBackend final : public Backend {
 public:
  CachingAllocator& allocator() override { return allocator_; }
  const Kernels& kernels() const override { return kernels_; }
  Stream* stream() override { return nullptr; }

 private:
  CachingAllocator allocator_{{acquire, release}};
  CpuKernels kernels_;
};

}  // namespace

Backend& host_backend() {
  static Immortal<HostBackend> backend;
  return backend.value;
}

}  // namespace lockstep::detail::cpu
