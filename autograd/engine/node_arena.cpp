// The node arena: a bump allocator for the graph's bookkeeping.
//
// Each thread fills a page with nodes in the order of their recording, so a walk over a graph that
// has outgrown the caches streams through memory instead of hopping about. A page is free once all
// its blocks are, whichever threads free them. Free pages are kept for the next graph, which then
// costs no page faults.
#include <array>
#include <atomic>
#include <bit>
#include <cstdint>
#include <functional>
#include <mutex>
#include <new>
#include <queue>

#include <lockstep/autograd/engine/node.h>
#include <lockstep/base/scoped.h>

namespace lockstep::detail {
namespace {

/// Small, since one node that the user keeps holds on to all of its page.
constexpr std::size_t page_bytes = 4096;
constexpr std::size_t pages_in_slab = 64;
constexpr std::size_t grain = alignof(std::max_align_t);
#if defined(__SANITIZE_ADDRESS__)
constexpr std::size_t largest_block = 0;  // AddressSanitizer sees only the heap's own blocks.
#else
constexpr std::size_t largest_block = page_bytes / 4;
#endif

struct alignas(page_bytes) Page {
  /// Bytes not yet freed, counting this header and the unused rest. At 0 the page is free.
  std::atomic<std::size_t> outstanding;
  alignas(grain) std::array<std::byte, page_bytes - grain> blocks;
};

/// Hands out the lowest page first, so that nodes recorded in a row stay adjacent across pages.
class FreePages {
 public:
  Page& take() {
    const std::scoped_lock lock(mutex_);
    if (pages_.empty()) {
      for (Page& page : *slabs_.emplace_back(std::make_unique_for_overwrite<Slab>()))
        pages_.push(&page);
    }
    Page& page = *pages_.top();
    pages_.pop();
    page.outstanding.store(page_bytes, std::memory_order_relaxed);
    return page;
  }

  void add(Page& page) {
    const std::scoped_lock lock(mutex_);
    pages_.push(&page);
  }

 private:
  using Slab = std::array<Page, pages_in_slab>;

  std::mutex mutex_;
  std::vector<std::unique_ptr<Slab>> slabs_;
  std::priority_queue<Page*, std::vector<Page*>, std::greater<>> pages_;
};

FreePages& free_pages() {
  static Immortal<FreePages> pages;
  return pages.value;
}

void give_back(Page& page, std::size_t bytes) {
  if (page.outstanding.fetch_sub(bytes, std::memory_order_acq_rel) == bytes) free_pages().add(page);
}

/// The page that a thread is filling.
class OpenPage {
 public:
  void* take(std::size_t bytes) {
    if (bytes > room_) turn_page();
    return page_->blocks.data() + (page_->blocks.size() - std::exchange(room_, room_ - bytes));
  }

 private:
  void turn_page() {
    static thread_local const OnExit at_thread_exit([this] { leave_page(); });
    leave_page();
    page_ = &free_pages().take();
    room_ = page_->blocks.size();
  }

  void leave_page() {
    if (page_ != nullptr)
      give_back(*std::exchange(page_, nullptr), grain + std::exchange(room_, 0));
  }

  Page* page_ = nullptr;
  std::size_t room_ = 0;
};

// It has no destructor, so that it can still serve the destructors of the user's statics.
constinit thread_local OpenPage open_page;

bool fits_on_page(std::size_t bytes, std::size_t alignment) {
  return bytes > 0 && bytes <= largest_block && alignment <= grain;
}

std::size_t rounded(std::size_t bytes) { return (bytes + grain - 1) / grain * grain; }

}  // namespace

void* allocate_in_arena(std::size_t bytes, std::size_t alignment) {
  if (fits_on_page(bytes, alignment)) return open_page.take(rounded(bytes));
  return ::operator new(bytes, std::align_val_t{alignment});
}

void free_in_arena(void* block, std::size_t bytes, std::size_t alignment) noexcept {
  if (!fits_on_page(bytes, alignment)) return ::operator delete(block, std::align_val_t{alignment});
  const std::size_t offset = reinterpret_cast<std::uintptr_t>(block) % page_bytes;
  give_back(*reinterpret_cast<Page*>(static_cast<std::byte*>(block) - offset), rounded(bytes));
}

void prefetch_earlier(const Function& function) {
  constexpr std::size_t line_bytes = 64;
  constexpr std::size_t lines_in_node = 7;  // With its edges and outputs, on average.
  // A prefetch cannot fault, so it does no harm if nothing is there.
  const std::uintptr_t earlier = reinterpret_cast<std::uintptr_t>(&function) - page_bytes;
  for (std::size_t line = 0; line < lines_in_node; ++line) {
    __builtin_prefetch(std::bit_cast<const void*>(earlier - line * line_bytes));
  }
}

}  // namespace lockstep::detail
