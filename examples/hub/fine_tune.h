// Fine-tuning of a causal language model on a file of token ids.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include <lockstep/lockstep.h>

namespace hub {

using namespace lockstep;

/// The flags that the language models share.
struct Choices {
  std::vector<train::Flag> flags() {
    return {{"--model", &model, "A folder with config.json and safetensors weights"},
            {"--context", &context, "The number of tokens in a sample"}};
  }

  void require_inputs(const train::Options& options) const {
    if (!model.empty() && !options.data.empty()) return;
    throw Error("--model and --data are both needed; examples/gpt2/prepare.py provides them");
  }

  void require_context_within(std::int64_t most) const {
    if (context >= 1 && context <= most) return;
    throw Error("--context: this model takes from 1 to " + std::to_string(most) + " tokens, not " +
                std::to_string(context));
  }

  std::filesystem::path model;
  std::int64_t context = 128;
};

/// Trains the parameters that are not frozen. The model turns ids into logits.
template <class Model>
void fine_tune(DataParallel<Model>& parallel, const train::Options& options, std::int64_t context,
               std::int64_t vocabulary,
               const std::function<train::StateDict()>& saved_weights = {}) {
  const auto windows = [&](train::Split split) {
    return train::load_tokens(options.data, split, context, {.vocabulary = vocabulary});
  };
  Tensors parameters = parallel.module().parameters();
  std::erase_if(parameters, [](const Tensor& parameter) { return !parameter.requires_grad(); });
  optim::Sharded<optim::AdamW> optimizer(parallel.wrapper(), parameters,
                                         {.lr = options.lr, .weight_decay = 0.01});

  train::Run run(options, parallel, optimizer, windows(train::Split::train));
  run.saved_state().require_same("context", std::to_string(context));
  if (saved_weights) run.set_saved_weights(saved_weights);
  if (options.eval) {
    run.evaluate_on(windows(train::Split::test),
                    [&](const Tensor& ids) { return parallel.forward(ids); });
  }

  while (run.next_step()) {
    optimizer.zero_grad();
    run.backward([&](const train::Batch& batch) {
      return cross_entropy(parallel.forward(batch.inputs).flatten(0, 1), batch.targets.flatten());
    });
    nn::clip_grad_norm_(parameters, 1.0);
    optimizer.step();
  }
  run.finish();
}

}  // namespace hub
