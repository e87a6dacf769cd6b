// The config.json of a model, as transformers reads and writes it.
#pragma once

#include <nlohmann/json.hpp>

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

namespace hub {

/// Every error names the file and the setting. A setting that is null counts as absent.
class ConfigFile {
 public:
  using Json = nlohmann::json;

  explicit ConfigFile(const std::filesystem::path&);

  Json value(const char* key, const Json& by_default = {}) const;
  bool flag(const char* key, bool by_default) const;
  std::int64_t size(const char* key, std::int64_t by_default, std::int64_t most = 1 << 20) const;
  double positive(const char* key, double by_default) const;
  /// The settings inside one that is an object.
  ConfigFile inside(const char* key) const;

  /// Refuses any of these settings that has another value. Each stands for a variant of the model.
  void require(const Json& settings) const;
  [[noreturn]] void refuse(const char* key, std::string_view expected) const;
  [[noreturn]] void fail(std::string_view reason) const;

  /// The file that goes with the weights once they are float32.
  std::string text_for_float32() const;

 private:
  std::filesystem::path path_;
  Json settings_;
};

}  // namespace hub
