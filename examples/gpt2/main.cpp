// Fine-tunes a published GPT-2: lockstep run -n 2 gpt2 --model DIR --data tokens.npy --save DIR
#include <filesystem>
#include <string>
#include <utility>
#include <vector>

#include "folder.h"
#include "model.h"

namespace gpt2 {
namespace {

namespace fs = std::filesystem;

/// What this program's own flags set.
struct Choices {
  fs::path model;
  std::int64_t context = 128;
};

Config checked_config(const Choices& choices, const train::Options& options) {
  if (choices.model.empty() || options.data.empty()) {
    throw Error("--model and --data are both needed; examples/gpt2/prepare.py provides them");
  }
  Config config = read_config(choices.model / config_name);
  if (choices.context < 1 || choices.context > config.positions) {
    throw Error("--context: this model takes from 1 to " + std::to_string(config.positions) +
                " tokens, not " + std::to_string(choices.context));
  }
  return config;
}

/// run_program() has checked the flags, but does not know the files that --save puts into `folder`.
void check_saved_files(const train::Options& options, const fs::path& model,
                       const fs::path& folder) {
  std::vector<train::FlagPath> inputs{{"--model", model / weights_name},
                                      {"--model", model / config_name}};
  std::vector<train::FlagPath> outputs{{"--save", folder / config_name}};
  for (const char* name : copied_names) {
    if (!fs::exists(model / name)) continue;
    inputs.push_back({"--model", model / name});
    outputs.push_back({"--save", folder / name});
  }
  train::require_separate_files(options, inputs, outputs);
}

void train_model(DataParallel<Model>& parallel, const train::Options& options, std::int64_t context,
                 std::int64_t vocabulary) {
  const auto windows = [&](train::Split split) {
    return train::load_tokens(options.data, split, context, {.vocabulary = vocabulary});
  };
  const Tensors parameters = parallel.module().parameters();
  optim::Sharded<optim::AdamW> optimizer(parallel.wrapper(), parameters,
                                         {.lr = options.lr, .weight_decay = 0.01});

  train::Run run(options, parallel, optimizer, windows(train::Split::train));
  run.saved_state().require_same("context", std::to_string(context));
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

void fine_tune(const Choices& choices, train::Options options) {
  const Config config = checked_config(choices, options);
  const fs::path folder = options.save.extension() == ".safetensors" ? fs::path() : options.save;
  if (!folder.empty()) {
    options.save = folder / weights_name;
    check_saved_files(options, choices.model, folder);
  }

  DataParallel<Model> parallel([&] { return std::make_unique<Model>(config, options.dropout); },
                               options.devices, Group::world(), {.wire = options.wire});
  // Run's strict load would refuse the names that published weights have.
  const fs::path init = std::exchange(options.init, {});
  load_weights(parallel.module(), init.empty() ? choices.model / weights_name : init);
  empty_cache();  // Frees the memory that held the file's copy of the weights.

  const bool writes_folder = !folder.empty() && Group::world().rank() == 0;
  if (writes_folder) fs::create_directories(folder);
  train_model(parallel, options, choices.context, config.vocabulary);
  if (writes_folder) complete_folder(folder, config, choices.model);
}

}  // namespace
}  // namespace gpt2

int main(int argc, char** argv) {
  gpt2::Choices choices;
  return lockstep::train::run_program(
      argc, argv,
      {.description = "Fine-tunes a published GPT-2 on an npy file of token ids.\n"
                      "--save names a folder for transformers, unless it ends in .safetensors.",
       .defaults = {.epochs = 1, .batch_size = 4, .lr = 5e-5},
       .body = [&](const auto& options) { gpt2::fine_tune(choices, options); },
       .flags = {{"--model", &choices.model, "A folder with config.json and model.safetensors"},
                 {"--context", &choices.context, "The number of tokens in a sample"}}});
}
