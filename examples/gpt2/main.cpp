// Fine-tunes a published GPT-2: lockstep run -n 2 gpt2 --model DIR --data tokens.npy --save DIR
#include <utility>

#include "hub/fine_tune.h"
#include "hub/folder.h"
#include "model.h"

namespace gpt2 {
namespace {

/// Takes the weights of a GPT2LMHeadModel, or of a bare GPT2Model.
void adapt_names(hub::Weights& weights) {
  for (const auto& [name, array] : std::exchange(weights, {})) {
    // Despite their names, these are the causal mask and its filler.
    if (name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias")) continue;
    const bool is_bare = !name.starts_with("transformer.") && name != "lm_head.weight";
    weights.emplace(is_bare ? "transformer." + name : name, array);
  }
  hub::merge_output_layer(weights, "transformer.wte.weight");
}

void fine_tune(const hub::Choices& choices, train::Options options) {
  choices.require_inputs(options);
  const Config config = read_config(choices.model / hub::config_name);
  choices.require_context_within(config.positions);
  const hub::Output output(options, choices.model, hub::whole_model);

  DataParallel<Model> parallel([&] { return std::make_unique<Model>(config, options.dropout); },
                               options.devices, Group::world(),
                               {.wire = options.wire, .sharding = options.sharding});
  // Run's strict load would refuse the names that published weights have.
  const std::filesystem::path init = std::exchange(options.init, {});
  hub::load_weights(parallel.module(), init.empty() ? hub::weights_in(choices.model) : init,
                    adapt_names);

  hub::fine_tune(parallel, options, choices.context, config.vocabulary);
  output.complete(config.text);
}

}  // namespace
}  // namespace gpt2

int main(int argc, char** argv) {
  hub::Choices choices;
  return lockstep::train::run_program(
      argc, argv,
      {.description = "Fine-tunes a published GPT-2 on an npy file of token ids.\n"
                      "--save names a folder for transformers, unless it ends in .safetensors.",
       .defaults = {.epochs = 1, .batch_size = 4, .lr = 5e-5},
       .body = [&](const auto& options) { gpt2::fine_tune(choices, options); },
       .flags = choices.flags()});
}
