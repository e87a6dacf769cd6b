// The config.json of a Llama, or of a model that is built alike: SmolLM, Mistral and Qwen.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace llama {

struct Config {
  std::int64_t vocabulary;
  std::int64_t positions;  ///< The longest context over which attention is complete.
  std::int64_t width;
  std::int64_t inner_width;  ///< The hidden width of a block's MLP.
  std::int64_t layers;
  std::int64_t heads;
  std::int64_t key_heads;
  std::int64_t head_width;
  double epsilon;
  double rope_base;
  std::vector<double> rope_scales;  ///< What each frequency is multiplied by, for long contexts.
  std::optional<std::int64_t> padding_id;
  bool ties_output;
  bool has_qkv_bias;
  bool has_out_bias;
  bool has_mlp_bias;
  bool norms_queries_and_keys;
  std::string text;  ///< The config.json that goes with these weights once they are float32.
};

/// Low-rank adaptation (LoRA) of the query and value projections. A rank of 0 means none.
struct Lora {
  double alpha() const { return given_alpha > 0 ? given_alpha : 2 * static_cast<double>(rank); }

  std::int64_t rank = 0;
  double given_alpha = 0;
};

/// Refuses a file that asks for anything that the model would not compute.
Config read_config(const std::filesystem::path&);

/// The adapter_config.json by which PEFT loads the adapter.
std::string adapter_config(const Lora&, const std::filesystem::path& base_model);

}  // namespace llama
