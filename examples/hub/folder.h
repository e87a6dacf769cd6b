// A model's folder, as the Hugging Face hub publishes it and as transformers loads it.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <string>

#include <lockstep/nn/module.h>
#include <lockstep/train/options.h>

namespace hub {

using Weights = std::map<std::string, lockstep::Array>;

constexpr const char* config_name = "config.json";

/// model.safetensors, or else the index of the files that the weights are split over.
std::filesystem::path weights_in(const std::filesystem::path& folder);

/// Loads a file into the model, once `adapt` has given the arrays the model's names.
void load_weights(lockstep::nn::Module&, const std::filesystem::path& file,
                  const std::function<void(Weights&)>& adapt);

/// For a model whose output layer is its embedding. A file may hold that under either name, or
/// both.
void merge_output_layer(Weights&, const std::string& embedding);

/// The names of the two files that describe what was trained.
struct Layout {
  const char* weights;
  const char* config;
};
constexpr Layout whole_model{"model.safetensors", config_name};
constexpr Layout peft_adapter{"adapter_model.safetensors", "adapter_config.json"};

/// What --save names: a folder, unless it ends in .safetensors.
class Output {
 public:
  /// Points `options.save` at the file of weights, refuses to overwrite an input, and makes the
  /// folder.
  Output(lockstep::train::Options& options, std::filesystem::path model, Layout);
  /// Gives the folder all but the weights: the config, and the tokenizer that the model has.
  void complete(const std::string& config) const;

 private:
  std::filesystem::path model_;
  std::filesystem::path folder_;  ///< Empty unless this rank writes one.
  Layout layout_;
};

}  // namespace hub
