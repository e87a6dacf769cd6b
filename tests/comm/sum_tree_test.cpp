#include <gtest/gtest.h>

#include <algorithm>
#include <set>
#include <tuple>
#include <utility>
#include <vector>

#include <lockstep/base/hash.h>
#include <lockstep/comm/mpi/tree_reduction.h>

namespace lockstep::test {
namespace {

using detail::IndexRange;
using detail::SumTree;

/// Plays a reduction through on paper.
class Simulation {
 public:
  Simulation(int nodes, int fan_in, std::int64_t length) : sent(nodes), messages(nodes) {
    const SumTree tree(nodes, fan_in);
    for (int node = 0; node < nodes; ++node) {
      routes_.push_back(tree.route(node, length));
      holdings.push_back({{0, length}, detail::digest_with(0, node), 1});
    }
    for (int level = 0; level < tree.height(); ++level) play(level);
  }

  struct Holding {
    IndexRange part;
    std::uint64_t order;  ///< A digest of what was added to what.
    int terms;
  };
  std::vector<Holding> holdings;
  std::vector<std::int64_t> sent;
  std::vector<std::size_t> messages;

 private:
  void play(int height) {
    std::set<std::tuple<int, int, std::int64_t, std::int64_t>> sends;
    decltype(sends) receives;
    std::vector<Holding> next;
    for (int node = 0; node < std::ssize(routes_); ++node) {
      const SumTree::Level& level = routes_[node][height];
      for (const auto& [to, part] : level.sent) {
        sends.emplace(node, to, part.begin, part.end);
        sent[node] += part.length();
        ++messages[node];
      }
      for (const auto& branch : level.terms) {
        for (const auto& [from, part] : branch) {
          if (from != node) receives.emplace(from, node, part.begin, part.end);
        }
      }
      next.push_back(add_up(level));
    }
    EXPECT_EQ(sends, receives);
    holdings = next;
  }

  Holding add_up(const SumTree::Level& level) const {
    Holding sum{level.kept, 0, 0};
    for (const auto& branch : level.terms) {
      std::int64_t covered = level.kept.begin;
      for (const auto& [from, part] : branch) {
        EXPECT_EQ(std::exchange(covered, part.end), part.begin);
        EXPECT_EQ(overlap(holdings[from].part, part).length(), part.length());
        EXPECT_EQ(holdings[from].order, holdings[branch[0].node].order);
      }
      EXPECT_EQ(covered, level.kept.end);
      if (branch.empty()) continue;
      sum.order = detail::digest_with(sum.order, holdings[branch[0].node].order);
      sum.terms += holdings[branch[0].node].terms;
    }
    return sum;
  }

  std::vector<std::vector<SumTree::Level>> routes_;
};

TEST(SumTree, EveryElementIsAddedOnceAndInOneOrder) {
  for (const int fan_in : {2, 8}) {
    for (const int nodes : {2, 3, 5, 8, 9, 11, 17, 31, 64, 65}) {
      std::set<std::uint64_t> orders;
      for (const std::int64_t length : {1, 7, 1000}) {
        std::int64_t covered = 0;
        for (const auto& [part, order, terms] : Simulation(nodes, fan_in, length).holdings) {
          EXPECT_EQ(std::exchange(covered, part.end), part.begin);
          if (part.length() == 0) continue;
          EXPECT_EQ(terms, nodes);
          orders.insert(order);
        }
        EXPECT_EQ(covered, length);
      }
      EXPECT_EQ(orders.size(), 1) << nodes << " nodes, at most " << fan_in << " at a time";
    }
  }
}

TEST(SumTree, ANodeSendsItsArrayAboutOnceToFewPeers) {
  constexpr std::int64_t length = 1 << 20;
  const Simulation even(1024, 8, length);
  EXPECT_EQ(std::ranges::max(even.sent), length - (length / 1024));
  EXPECT_EQ(std::ranges::max(even.messages), 7 + 7 + 3 + 3);
  for (const int nodes : {11, 67, 1021}) {
    const Simulation prime(nodes, 8, length);
    EXPECT_LE(std::ranges::max(prime.sent), length * 5 / 4) << nodes;
    EXPECT_LE(std::ranges::max(prime.messages), 40) << nodes;
  }
}

}  // namespace
}  // namespace lockstep::test
