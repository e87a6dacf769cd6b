#include "folder.h"

#include <array>
#include <fstream>

#include <lockstep/array/files/safetensors.h>
#include <lockstep/array/memory.h>
#include <lockstep/autograd/ops.h>
#include <lockstep/comm/group.h>
#include <lockstep/train/program.h>

namespace hub {
namespace {

namespace fs = std::filesystem;
using namespace lockstep;

/// The tokenizer and the settings for generation, which fine-tuning leaves as they are.
constexpr std::array copied_names{"tokenizer.json",
                                  "tokenizer.model",
                                  "tokenizer_config.json",
                                  "special_tokens_map.json",
                                  "added_tokens.json",
                                  "vocab.json",
                                  "merges.txt",
                                  "chat_template.jinja",
                                  "generation_config.json"};

/// Writes a temporary file and renames it, so that a failure leaves what was there.
void replace_file(const fs::path& path, const std::function<void(const fs::path&)>& write) {
  const fs::path partial = path.string() + ".partial";
  fs::remove(partial);
  write(partial);
  fs::rename(partial, path);
}

}  // namespace

fs::path weights_in(const fs::path& folder) {
  const fs::path index = folder / "model.safetensors.index.json";
  return !fs::exists(folder / whole_model.weights) && fs::exists(index)
             ? index
             : folder / whole_model.weights;
}

void load_weights(nn::Module& model, const fs::path& file,
                  const std::function<void(Weights&)>& adapt) {
  Weights weights = open_safetensors(file);  // A rank may have no room for all of them at once.
  try {
    adapt(weights);
    model.load_state_dict(weights);
  } catch (const Error& error) {
    throw Error(file.string() + ": " + error.what());
  }
  weights.clear();
  empty_cache();  // Frees the memory that the weights were read into.
}

void merge_output_layer(Weights& weights, const std::string& embedding) {
  const auto output = weights.extract("lm_head.weight");
  if (output.empty()) return;
  const Tensor tied(weights.emplace(embedding, output.mapped()).first->second);
  if (!equal(tied, Tensor(output.mapped()))) {
    throw Error("lm_head.weight differs from " + embedding + ", but the two are tied");
  }
}

Output::Output(train::Options& options, fs::path model, Layout layout)
    : model_(std::move(model)), layout_(layout) {
  if (options.save.empty() || options.save.extension() == ".safetensors") return;
  const fs::path folder = options.save;
  options.save /= layout.weights;
  // run_program() has checked the flags, but does not know the files that go into the folder.
  std::vector<train::FlagPath> inputs{{"--model", weights_in(model_)},
                                      {"--model", model_ / config_name}};
  std::vector<train::FlagPath> outputs{{"--save", folder / layout.config}};
  for (const char* name : copied_names) {
    if (!fs::exists(model_ / name)) continue;
    inputs.push_back({"--model", model_ / name});
    outputs.push_back({"--save", folder / name});
  }
  train::require_separate_files(options, inputs, outputs);
  if (Group::world().rank() != 0) return;
  folder_ = folder;
  fs::create_directories(folder_);
}

void Output::complete(const std::string& config) const {
  if (folder_.empty()) return;
  replace_file(folder_ / layout_.config, [&](const fs::path& path) {
    std::ofstream stream(path);
    if (!(stream << config).flush()) throw Error(path.string() + ": cannot be written");
  });
  for (const char* name : copied_names) {
    if (!fs::exists(model_ / name)) continue;
    replace_file(folder_ / name, [&](const fs::path& to) { fs::copy_file(model_ / name, to); });
  }
}

}  // namespace hub
