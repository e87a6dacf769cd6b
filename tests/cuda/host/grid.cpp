// Runs a block's threads as fibers. Each goes alone as far as it can, to a barrier or to its end.

#include "grid.h"

#include <boost/context/fiber.hpp>
#include <boost/context/protected_fixedsize_stack.hpp>
#include <cub/block/block_reduce.cuh>

#include <cstdint>
#include <vector>

#include "devices.h"
#include "errors.h"

uint3 threadIdx;
uint3 blockIdx;
dim3 blockDim;
dim3 gridDim;

namespace cuda_host {
namespace {

using Fiber = boost::context::fiber;

constexpr std::size_t stack_bytes = std::size_t{128} << 10;

std::uint64_t volume(dim3 extent) { return std::uint64_t{extent.x} * extent.y * extent.z; }

/// The odd numbers go first and then the even ones. So with no barrier between them, some thread
/// overtakes each of the usual writers: the first, the last, and the neighbour on either side.
uint3 index_at_turn(std::uint64_t turn, dim3 extent) {
  const std::uint64_t odd = volume(extent) / 2;
  const std::uint64_t number = turn < odd ? 2 * turn + 1 : 2 * (turn - odd);
  if (number < extent.x) return {static_cast<unsigned>(number), 0, 0};
  const std::uint64_t row = number / extent.x;
  return {static_cast<unsigned>(number % extent.x), static_cast<unsigned>(row % extent.y),
          static_cast<unsigned>(row / extent.y)};
}

/// A fiber takes one thread after another until a barrier stops it, so a kernel with no barriers
/// needs only one. Fibers never end; they are kept for the next block.
class BlockRunner {
 public:
  void run(const std::function<void()>& thread) {
    thread_ = &thread;
    threads_ = volume(blockDim);
    started_ = 0;
    while (started_ < threads_) resume(take_idle_fiber());
    while (!waiting_.empty()) pass_barrier();
  }

  void wait_at(std::source_location barrier) {
    if (!waiting_.empty() && barrier.line() != barrier_.line()) {
      fail_at_barrier(fmt::format("others are at line {}", barrier.line()));
    }
    barrier_ = barrier;
    is_at_barrier_ = true;
    yield();
  }

 private:
  struct Waiting {
    Fiber fiber;
    uint3 index;
  };

  void yield() { scheduler_ = std::move(scheduler_).resume(); }

  void resume(Fiber fiber) {
    is_at_barrier_ = false;
    Fiber stopped = std::move(fiber).resume();
    if (is_at_barrier_) {
      waiting_.push_back({std::move(stopped), threadIdx});
    } else {
      idle_.push_back(std::move(stopped));
    }
  }

  void pass_barrier() {
    if (waiting_.size() < threads_) fail_at_barrier("the others have returned");
    released_.swap(waiting_);
    for (Waiting& thread : released_) {
      threadIdx = thread.index;
      resume(std::move(thread.fiber));
    }
    released_.clear();
  }

  Fiber take_idle_fiber() {
    if (idle_.empty()) {
      return {std::allocator_arg, boost::context::protected_fixedsize_stack(stack_bytes),
              [this](Fiber&& scheduler) -> Fiber { serve(std::move(scheduler)); }};
    }
    Fiber fiber = std::move(idle_.back());
    idle_.pop_back();
    return fiber;
  }

  [[noreturn]] void serve(Fiber scheduler) {
    scheduler_ = std::move(scheduler);
    while (true) {
      while (started_ < threads_) {
        threadIdx = index_at_turn(started_++, blockDim);
        (*thread_)();
      }
      yield();
    }
  }

  [[noreturn]] void fail_at_barrier(std::string_view others) const {
    fault(fmt::format("{} of {} threads are at the barrier at {}:{}, but {}", waiting_.size(),
                      threads_, barrier_.file_name(), barrier_.line(), others));
  }

  const std::function<void()>* thread_ = nullptr;
  std::uint64_t threads_ = 0;
  std::uint64_t started_ = 0;
  std::source_location barrier_;
  bool is_at_barrier_ = false;
  Fiber scheduler_;
  std::vector<Fiber> idle_;
  std::vector<Waiting> waiting_;
  std::vector<Waiting> released_;
};

}  // namespace

void run_grid(dim3 grid, dim3 block, const std::function<void()>& thread) {
  gridDim = grid;
  blockDim = block;
  for (std::uint64_t turn = 0; turn < volume(grid); ++turn) {
    blockIdx = index_at_turn(turn, grid);
    immortal<BlockRunner>().run(thread);
  }
}

void expect_block_of(unsigned threads) {
  if (blockDim.x == threads && volume(blockDim) == threads) return;
  fault(
      fmt::format("a collective for {} threads runs in a block of {}", threads, volume(blockDim)));
}

}  // namespace cuda_host

void __syncthreads(std::source_location barrier) {
  cuda_host::immortal<cuda_host::BlockRunner>().wait_at(barrier);
}
