#include "config.h"

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <cerrno>
#include <cstring>
#include <fstream>

#include <lockstep/array/error.h>

namespace gpt2 {
namespace {

using lockstep::Error;
using lockstep::GeluApproximation;
using nlohmann::json;

[[noreturn]] void refuse(const char* key, const json& value, std::string_view expected) {
  throw Error(fmt::format("'{}' is {}, but this program needs {}", key, value.dump(), expected));
}

/// The defaults are those of the smallest GPT-2.
std::int64_t size_of(const json& file, const char* key, std::int64_t by_default,
                     std::int64_t most = 1 << 20) {
  const json value = file.value(key, json());
  if (value.is_null()) return by_default;
  if (!value.is_number_integer() || value < 1 || value > most) {
    refuse(key, value, fmt::format("a whole number from 1 to {}", most));
  }
  return value;
}

double epsilon_of(const json& file) {
  const json value = file.value("layer_norm_epsilon", json(1e-5));
  if (!value.is_number() || value <= 0) refuse("layer_norm_epsilon", value, "a positive number");
  return value;
}

GeluApproximation gelu_of(const json& file) {
  const json name = file.value("activation_function", json("gelu_new"));
  if (name == "gelu") return GeluApproximation::none;
  if (name == "gelu_new" || name == "gelu_pytorch_tanh") return GeluApproximation::tanh;
  refuse("activation_function", name, "gelu, gelu_new or gelu_pytorch_tanh");
}

void refuse_variants(const json& file) {
  const json plain = {{"model_type", "gpt2"},
                      {"add_cross_attention", false},
                      {"pruned_heads", json::object()},
                      {"quantization_config", nullptr},
                      {"scale_attn_by_inverse_layer_idx", false},
                      {"scale_attn_weights", true},
                      {"tie_word_embeddings", true}};
  for (const auto& [key, expected] : plain.items()) {
    const json value = file.value(key, expected);
    if (value != expected) refuse(key.c_str(), value, expected.dump());
  }
}

Config parse(json file) {
  if (!file.is_object()) throw Error("it holds no JSON object");
  refuse_variants(file);
  // transformers accepts a second name for four of the sizes, and lets that one win.
  const auto width = size_of(file, "hidden_size", size_of(file, "n_embd", 768));
  const auto heads = size_of(file, "num_attention_heads", size_of(file, "n_head", 12));
  if (width % heads != 0) {
    throw Error(fmt::format("a width of {} does not divide into {} heads", width, heads));
  }
  for (const char* key : {"dtype", "torch_dtype"}) {
    if (file.contains(key)) file[key] = "float32";
  }
  return {.vocabulary = size_of(file, "vocab_size", 50257),
          .positions = size_of(file, "max_position_embeddings", size_of(file, "n_positions", 1024)),
          .width = width,
          .inner_width = size_of(file, "n_inner", 4 * width),
          .heads = heads,
          .layers = size_of(file, "num_hidden_layers", size_of(file, "n_layer", 12, 256), 256),
          .epsilon = epsilon_of(file),
          .gelu = gelu_of(file),
          .text = file.dump(2) + '\n'};
}

/// The limits keep a wrong file from filling the memory or the stack.
json read_json(std::istream& stream) {
  constexpr std::streamsize longest = 1 << 20;
  constexpr int deepest = 64;
  std::string text(longest + 1, '\0');
  text.resize(stream.read(text.data(), longest + 1).gcount());
  if (stream.bad()) throw Error(std::strerror(errno));
  if (std::ssize(text) > longest) throw Error(fmt::format("it is larger than {} bytes", longest));

  // This pass keeps nothing, since keeping values through a callback takes quadratic time.
  using Event = json::parse_event_t;
  const json nothing = json::parse(text, [&](int depth, Event event, const json& /*value*/) {
    if ((event == Event::array_start || event == Event::object_start) && depth >= deepest) {
      throw Error(fmt::format("its JSON is nested deeper than {} levels", deepest));
    }
    return false;
  });
  return json::parse(text);
}

}  // namespace

Config read_config(const std::filesystem::path& path) {
  try {
    std::ifstream stream(path);
    if (!stream) throw Error(std::strerror(errno));
    return parse(read_json(stream));
  } catch (const std::exception& error) {
    throw Error(path.string() + ": " + error.what());
  }
}

}  // namespace gpt2
