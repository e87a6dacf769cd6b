#include "folder.h"

#include <fstream>
#include <functional>
#include <map>
#include <string>

#include <lockstep/array/error.h>
#include <lockstep/array/files/safetensors.h>
#include <lockstep/autograd/ops.h>

namespace gpt2 {
namespace {

namespace fs = std::filesystem;
using namespace lockstep;
using Weights = std::map<std::string, Array>;

constexpr const char* output_layer = "lm_head.weight";

Weights with_our_names(const Weights& published) {
  Weights weights;
  for (const auto& [name, array] : published) {
    // Despite their names, these are the causal mask and its filler.
    if (name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias")) continue;
    const bool is_bare = !name.starts_with("transformer.") && name != output_layer;
    weights.emplace(is_bare ? "transformer." + name : name, array);
  }
  return weights;
}

/// A file may hold the tied weight under either name, or under both.
void merge_output_layer(Weights& weights) {
  const auto output = weights.extract(output_layer);
  if (output.empty()) return;
  const Tensor given(output.mapped());
  const Tensor tied(weights.emplace("transformer.wte.weight", output.mapped()).first->second);
  if (given.shape() != tied.shape() || (given != tied).max().item<bool>()) {
    throw Error("lm_head.weight differs from wte.weight, but this program ties the two");
  }
}

/// Writes a temporary file and renames it, so that a failure leaves what was there.
void replace_file(const fs::path& path, const std::function<void(const fs::path&)>& write) {
  const fs::path partial = path.string() + ".partial";
  fs::remove(partial);
  write(partial);
  fs::rename(partial, path);
}

}  // namespace

void load_weights(nn::Module& model, const fs::path& file) {
  Weights weights = with_our_names(load_safetensors(file));
  try {
    merge_output_layer(weights);
    model.load_state_dict(weights);
  } catch (const Error& error) {
    throw Error(file.string() + ": " + error.what());
  }
}

void complete_folder(const fs::path& folder, const Config& config, const fs::path& original) {
  replace_file(folder / config_name, [&](const fs::path& path) {
    std::ofstream stream(path);
    if (!(stream << config.text).flush()) throw Error(path.string() + ": cannot be written");
  });
  for (const char* name : copied_names) {
    if (!fs::exists(original / name)) continue;
    replace_file(folder / name, [&](const fs::path& to) { fs::copy_file(original / name, to); });
  }
}

}  // namespace gpt2
