// Prints what backward spends on each node of a long chain of scalars, in nanoseconds.
// peer/engine_bench.py is its twin.
#include <algorithm>
#include <chrono>
#include <iostream>
#include <vector>

#include <lockstep/lockstep.h>

int main() {
  using namespace lockstep;
  constexpr int nodes = 10'000;
  constexpr int rounds = 21;
  std::vector<double> nanoseconds;
  for (int round = 0; round < rounds; ++round) {
    Tensor x = ones({}).requires_grad_();
    for (int node = 0; node < nodes; ++node) x = -x;
    const auto began = std::chrono::steady_clock::now();
    x.backward();
    const std::chrono::duration<double, std::nano> took = std::chrono::steady_clock::now() - began;
    nanoseconds.push_back(took.count() / nodes);
  }
  std::ranges::sort(nanoseconds);
  std::cout << nanoseconds[rounds / 2] << '\n';
}
