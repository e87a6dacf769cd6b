// The memory that checkpointing each block saves in one forward and backward pass of the GPT.
#include <iostream>

#include "../gpt.h"

using namespace lockstep;

int main() {
  gpt::Gpt model(0);
  const Tensor ids = randint(0, model.sizes.vocabulary, {12, model.sizes.context + 1});
  const auto megabytes = [](std::size_t bytes) { return static_cast<double>(bytes) / 1e6; };
  std::vector<std::vector<float>> gradients;
  std::cout.precision(3);

  for (const bool checkpointed : {false, true}) {
    model.checkpoints_blocks = checkpointed;
    model.zero_grad();
    reset_peak_memory();
    const std::size_t before = memory_stats().live_bytes;
    const Tensor loss =
        model.loss(ids.slice(1, 0, model.sizes.context), ids.slice(1, 1, model.sizes.context + 1));
    const std::size_t held = memory_stats().live_bytes - before;
    loss.backward();
    std::cout << (checkpointed ? "checkpointed" : "plain") << ": the graph holds "
              << megabytes(held) << " MB, and the peak is "
              << megabytes(memory_stats().peak_bytes - before) << " MB\n";
    gradients.push_back(model.tokens.weight.grad().to_vector<float>());
  }
  std::cout << "the gradients are " << (gradients[0] == gradients[1] ? "identical" : "different")
            << '\n';
}
