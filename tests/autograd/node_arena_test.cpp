// The memory that graphs live in.
#include <algorithm>
#include <random>
#include <set>
#include <span>
#include <thread>

#include <lockstep/autograd/engine/node.h>

#include "autograd/custom.h"
#include "support/expect.h"

namespace lockstep::test {
namespace {

using Block = detail::ArenaVector<std::size_t>;

/// x + x + ..., with `terms` terms.
Tensor long_sum(const Tensor& x, int terms) {
  Tensor sum = x;
  for (int term = 1; term < terms; ++term) sum = sum + x;
  return sum;
}

/// Frees and remakes blocks at random, each full of its own index. Some are too large for a page.
void churn(std::span<Block> blocks, unsigned seed) {
  std::mt19937 random(seed);
  for (int turn = 0; turn < 5000; ++turn) {
    const std::size_t index = random() % blocks.size();
    ASSERT_EQ(std::ranges::count(blocks[index], index), std::ssize(blocks[index]));
    blocks[index] = Block(random() % 160, index);
  }
}

TEST(NodeArena, BlocksKeepTheirContentsWhicheverThreadFreesTheirNeighbours) {
  std::array<std::vector<Block>, 3> sets;
  for (auto& blocks : sets) blocks.resize(300);
  for (unsigned round = 0; round < 4; ++round) {
    std::vector<std::jthread> threads;
    threads.reserve(sets.size());
    for (auto& blocks : sets) threads.emplace_back([&blocks, round] { churn(blocks, round); });
  }
}

TEST(NodeArena, AGraphOutlivesTheThreadThatRecordedIt) {
  const Tensor x = scalar(1);
  Tensor sum;
  std::thread([&] { sum = long_sum(x, 100); }).join();
  const Tensor other = long_sum(scalar(2), 1000);  // It would take any page that was freed early.
  sum.backward();
  EXPECT_EQ(x.grad().item<double>(), 100);
}

TEST(NodeArena, AGraphOutlivesAHookThatDropsItsLastHandle) {
  const Tensor x = scalar(1);
  Tensor sum = long_sum(x, 100);
  sum.register_hook([&](const Tensor& /*gradient*/) {
    sum = long_sum(scalar(2), 1000);
    return Tensor();
  });
  sum.backward();
  EXPECT_EQ(x.grad().item<double>(), 100);
}

TEST(NodeArena, LaterGraphsTakeThePagesOfEarlierOnesEvenIfTheirThreadsHaveEnded) {
#if defined(__SANITIZE_ADDRESS__)
  GTEST_SKIP() << "under AddressSanitizer the heap stands in for the arena";
#endif
  const Tensor x = scalar(1);
  std::set<std::uintptr_t> pages;
  const auto step = [&] {
    Tensor sum;
    std::thread([&] { sum = long_sum(x, 100); }).join();
    sum.backward();
    for (auto node = sum.grad_fn(); node->name() == "add";
         node = node->next_functions()[0].function) {
      pages.insert(reinterpret_cast<std::uintptr_t>(node.get()) / 4096);
    }
  };
  step();
  const std::size_t of_one_graph = pages.size();
  for (int again = 0; again < 200; ++again) step();
  EXPECT_LE(pages.size(), 3 * of_one_graph);
}

template <std::size_t bytes, std::size_t alignment>
struct Bulky final : Function {
  std::string name() const override { return "Bulky"; }
  Tensors forward(const Tensors& inputs) override {
    EXPECT_EQ(reinterpret_cast<std::uintptr_t>(factors.data()) % alignment, 0U);
    factors.fill(3);
    return {inputs[0] * 3};
  }
  Tensors backward(const Tensors& grads) override {
    return {grads[0] * int{std::ranges::min(factors)}};
  }

  alignas(alignment) std::array<std::uint8_t, bytes> factors{};
};

TEST(NodeArena, AFunctionMayHaveAnySizeAndAlignment) {
  const Tensor x = scalar(1);
  Tensors y{x};
  for (int repeat = 0; repeat < 4; ++repeat) {
    y = lockstep::apply<Bulky<1, 1>>(y);
    y = lockstep::apply<Bulky<64, 64>>(y);
    y = lockstep::apply<Bulky<10'000, 16>>(y);
  }
  y[0].backward();
  EXPECT_EQ(x.grad().item<double>(), 531'441);  // 3 to the 12th.
}

}  // namespace
}  // namespace lockstep::test
