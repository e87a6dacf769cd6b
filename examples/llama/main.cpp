// Fine-tunes a published Llama, whole or with LoRA:
//
//   lockstep run -n 2 llama --model DIR --data tokens.npy --lora-rank 8 --save DIR
#include <utility>

#include "hub/fine_tune.h"
#include "hub/folder.h"
#include "model.h"

namespace llama {
namespace {

namespace fs = std::filesystem;

/// What PEFT puts before the names of the model that it wraps.
constexpr std::string_view peft_prefix = "base_model.model.";

hub::Weights adapter_of(const Model& model, std::string_view prefix) {
  hub::Weights adapter;
  for (const auto& [name, array] : model.state_dict()) {
    if (is_adapter(name)) adapter[std::string(prefix) + name] = array;
  }
  return adapter;
}

void load_base(Model& model, const fs::path& file) {
  hub::load_weights(model, file, [&](hub::Weights& weights) {
    // Older files hold the frequencies, which the config gives too.
    std::erase_if(weights, [](const auto& entry) { return entry.first.ends_with(".inv_freq"); });
    if (model.config.ties_output) hub::merge_output_layer(weights, "model.embed_tokens.weight");
    weights.merge(adapter_of(model, ""));
  });
}

void load_adapter(Model& model, const fs::path& file) {
  hub::Weights adapter;
  for (const auto& [name, array] : load_safetensors(file)) {
    adapter[name.starts_with(peft_prefix) ? name.substr(peft_prefix.size()) : name] = array;
  }
  const nn::IncompatibleKeys skipped = model.load_matching(adapter);
  if (skipped.unexpected_keys.empty() && std::ranges::none_of(skipped.missing_keys, is_adapter))
    return;
  throw Error(file.string() + ": it is not an adapter of q_proj and v_proj for this model");
}

void fine_tune(const hub::Choices& choices, const Lora& lora, train::Options options) {
  choices.require_inputs(options);
  const Config config = read_config(choices.model / hub::config_name);
  choices.require_context_within(config.positions);
  if (lora.rank < 0 || lora.rank > config.width || lora.given_alpha < 0) {
    throw Error("--lora-rank must be from 0 to " + std::to_string(config.width) +
                ", and --lora-alpha positive");
  }
  const bool adapts = lora.rank > 0;
  const hub::Output output(options, choices.model, adapts ? hub::peft_adapter : hub::whole_model);

  DataParallel<Model> parallel(
      [&] { return std::make_unique<Model>(config, lora, options.dropout); }, options.devices,
      Group::world(), {.wire = options.wire, .sharding = options.sharding});
  Model& model = parallel.module();
  const fs::path init = std::exchange(options.init, {});
  load_base(model, init.empty() || adapts ? hub::weights_in(choices.model) : init);
  if (adapts && !init.empty()) load_adapter(model, init);

  // Neither the saved states nor the result repeat the weights under an adapter.
  if (adapts) options.checkpoint_skip_frozen = true;
  const auto saved = [&] { return adapts ? adapter_of(model, peft_prefix) : model.state_dict(); };
  hub::fine_tune(parallel, options, choices.context, config.vocabulary, saved);
  output.complete(adapts ? adapter_config(lora, choices.model) : config.text);
}

}  // namespace
}  // namespace llama

int main(int argc, char** argv) {
  hub::Choices choices;
  llama::Lora lora;
  std::vector flags = choices.flags();
  flags.push_back({"--lora-rank", &lora.rank, "Train only adapters of this rank"});
  flags.push_back(
      {"--lora-alpha", &lora.given_alpha, "Their scale times their rank; 0 means twice the rank"});
  return lockstep::train::run_program(
      argc, argv,
      {.description =
           "Fine-tunes a published Llama on an npy file of token ids.\n"
           "--save names a folder for transformers or PEFT, unless it ends in .safetensors.",
       .defaults = {.epochs = 1, .batch_size = 4, .lr = 5e-5},
       .body = [&](const auto& options) { llama::fine_tune(choices, lora, options); },
       .flags = flags});
}
