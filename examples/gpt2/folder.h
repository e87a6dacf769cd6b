// A model's folder, as the hub publishes it and as transformers loads it.
#pragma once

#include <array>
#include <filesystem>

#include <lockstep/nn/module.h>

#include "config.h"

namespace gpt2 {

constexpr const char* config_name = "config.json";
constexpr const char* weights_name = "model.safetensors";
/// The tokenizer and the settings for generation, which fine-tuning leaves as they are.
constexpr std::array copied_names{"tokenizer.json",
                                  "tokenizer_config.json",
                                  "special_tokens_map.json",
                                  "added_tokens.json",
                                  "vocab.json",
                                  "merges.txt",
                                  "generation_config.json"};

/// Loads the weights of a GPT2LMHeadModel, or of a bare GPT2Model.
void load_weights(lockstep::nn::Module& model, const std::filesystem::path& file);

/// Gives `folder` all but the weights: the config, and the tokenizer that `original` has.
void complete_folder(const std::filesystem::path& folder, const Config&,
                     const std::filesystem::path& original);

}  // namespace gpt2
