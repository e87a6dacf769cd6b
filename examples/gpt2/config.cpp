#include "config.h"

#include <fmt/format.h>

#include "hub/config_file.h"

namespace gpt2 {
namespace {

using lockstep::GeluApproximation;

GeluApproximation gelu_of(const hub::ConfigFile& file) {
  const auto name = file.value("activation_function", "gelu_new");
  if (name == "gelu") return GeluApproximation::none;
  if (name == "gelu_new" || name == "gelu_pytorch_tanh") return GeluApproximation::tanh;
  file.refuse("activation_function", "gelu, gelu_new or gelu_pytorch_tanh");
}

}  // namespace

Config read_config(const std::filesystem::path& path) {
  const hub::ConfigFile file(path);
  file.require({{"model_type", "gpt2"},
                {"add_cross_attention", false},
                {"pruned_heads", nlohmann::json::object()},
                {"quantization_config", nullptr},
                {"scale_attn_by_inverse_layer_idx", false},
                {"scale_attn_weights", true},
                {"tie_word_embeddings", true}});
  // The defaults are those of the smallest GPT-2. transformers accepts a second name for four of
  // the sizes, and lets that one win.
  const auto width = file.size("hidden_size", file.size("n_embd", 768));
  const auto heads = file.size("num_attention_heads", file.size("n_head", 12));
  if (width % heads != 0)
    file.fail(fmt::format("a width of {} does not divide into {} heads", width, heads));
  return {.vocabulary = file.size("vocab_size", 50257),
          .positions = file.size("max_position_embeddings", file.size("n_positions", 1024)),
          .width = width,
          .inner_width = file.size("n_inner", 4 * width),
          .heads = heads,
          .layers = file.size("num_hidden_layers", file.size("n_layer", 12, 256), 256),
          .epsilon = file.positive("layer_norm_epsilon", 1e-5),
          .gelu = gelu_of(file),
          .text = file.text_for_float32()};
}

}  // namespace gpt2
