#include "config.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numbers>

#include "hub/config_file.h"

namespace llama {
namespace {

std::vector<double> rope_scales(const hub::ConfigFile& rope, std::int64_t head_width, double base) {
  const char* key = rope.value("rope_type").is_null() ? "type" : "rope_type";
  const auto type = rope.value(key, "default");
  if (type != "default" && type != "linear" && type != "llama3")
    rope.refuse(key, "default, linear or llama3");
  rope.require({{"partial_rotary_factor", 1}});
  const double slowest = type == "default" ? 1 : 1 / rope.positive("factor", 1);
  std::vector<double> scales(head_width / 2, slowest);
  if (type != "llama3") return scales;
  // Llama 3 slows only the frequencies that turn few times within the context of its pre-training.
  const double context = rope.positive("original_max_position_embeddings", 8192);
  const double few = rope.positive("low_freq_factor", 1);
  const double many = rope.positive("high_freq_factor", 4);
  for (std::size_t pair = 0; pair < scales.size(); ++pair) {
    const double exponent = -static_cast<double>(pair) / static_cast<double>(scales.size());
    const double turns = context * std::pow(base, exponent) / (2 * std::numbers::pi);
    scales[pair] = std::lerp(slowest, 1.0, std::clamp((turns - few) / (many - few), 0.0, 1.0));
  }
  return scales;
}

}  // namespace

Config read_config(const std::filesystem::path& path) {
  const hub::ConfigFile file(path);
  const auto type = file.value("model_type");
  const bool is_qwen = type == "qwen2" || type == "qwen3";
  if (type != "llama" && type != "mistral" && !is_qwen)
    file.refuse("model_type", "llama, mistral, qwen2 or qwen3");
  file.require(
      {{"hidden_act", "silu"}, {"quantization_config", nullptr}, {"partial_rotary_factor", 1}});

  const auto width = file.size("hidden_size", 4096);
  const auto heads = file.size("num_attention_heads", 32);
  const auto key_heads = file.size("num_key_value_heads", heads);
  const auto head_width = file.size("head_dim", type == "qwen3" ? 128 : width / heads);
  if (heads % key_heads != 0 || head_width % 2 != 0) {
    file.fail(fmt::format("{} heads of width {} do not fit {} heads of keys and rotary embeddings",
                          heads, head_width, key_heads));
  }
  auto positions = file.size("max_position_embeddings", 2048, 1 << 30);
  if (type == "mistral" || file.flag("use_sliding_window", false)) {
    positions = std::min(positions, file.size("sliding_window", positions, 1 << 30));
  }
  // Version 5 of transformers renamed this object, and moved rope_theta into it.
  const auto rope =
      file.inside(file.value("rope_scaling").is_null() ? "rope_parameters" : "rope_scaling");
  const double base = rope.positive("rope_theta", file.positive("rope_theta", 10000));
  const auto padding = file.value("pad_token_id");
  const bool has_bias = type != "qwen2" && file.flag("attention_bias", false);
  return {.vocabulary = file.size("vocab_size", 32000),
          .positions = positions,
          .width = width,
          .inner_width = file.size("intermediate_size", 11008),
          .layers = file.size("num_hidden_layers", 32, 256),
          .heads = heads,
          .key_heads = key_heads,
          .head_width = head_width,
          .epsilon = file.positive("rms_norm_eps", 1e-6),
          .rope_base = base,
          .rope_scales = rope_scales(rope, head_width, base),
          .padding_id = padding.is_number_integer() ? std::optional(padding.get<std::int64_t>())
                                                    : std::nullopt,
          .ties_output = file.flag("tie_word_embeddings", false),
          .has_qkv_bias = has_bias || type == "qwen2",
          .has_out_bias = has_bias,
          .has_mlp_bias = file.flag("mlp_bias", false),
          .norms_queries_and_keys = type == "qwen3",
          .text = file.text_for_float32()};
}

std::string adapter_config(const Lora& lora, const std::filesystem::path& base_model) {
  const nlohmann::json settings{
      {"peft_type", "LORA"},
      {"task_type", "CAUSAL_LM"},
      {"base_model_name_or_path", std::filesystem::absolute(base_model).string()},
      {"r", lora.rank},
      {"lora_alpha", lora.alpha()},
      {"target_modules", nlohmann::json::array({"q_proj", "v_proj"})}};
  return settings.dump(2, ' ', false, nlohmann::json::error_handler_t::replace) + '\n';
}

}  // namespace llama
