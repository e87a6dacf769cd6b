// The config.json of a GPT-2, as transformers reads and writes it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

#include <lockstep/autograd/ops.h>

namespace gpt2 {

struct Config {
  std::int64_t vocabulary;
  std::int64_t positions;
  std::int64_t width;
  std::int64_t inner_width;  ///< The hidden width of a block's MLP.
  std::int64_t heads;
  std::int64_t layers;
  double epsilon;
  lockstep::GeluApproximation gelu;
  std::string text;  ///< The config.json that goes with these weights once they are float32.
};

/// Refuses a file that asks for anything that the model would not compute.
Config read_config(const std::filesystem::path&);

}  // namespace gpt2
