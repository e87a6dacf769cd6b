#include "config_file.h"

#include <fmt/format.h>

#include <cerrno>
#include <cstring>
#include <fstream>

#include <lockstep/array/error.h>

namespace hub {
namespace {

using lockstep::Error;
using nlohmann::json;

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

ConfigFile::ConfigFile(const std::filesystem::path& path) : path_(path) {
  try {
    std::ifstream stream(path);
    if (!stream) throw Error(std::strerror(errno));
    settings_ = read_json(stream);
  } catch (const std::exception& error) {
    fail(error.what());
  }
  if (!settings_.is_object()) fail("it holds no JSON object");
}

json ConfigFile::value(const char* key, const json& by_default) const {
  const json found = settings_.value(key, json());
  return found.is_null() ? by_default : found;
}

bool ConfigFile::flag(const char* key, bool by_default) const {
  const json found = value(key, by_default);
  if (!found.is_boolean()) refuse(key, "true or false");
  return found;
}

std::int64_t ConfigFile::size(const char* key, std::int64_t by_default, std::int64_t most) const {
  const json found = value(key);
  if (found.is_null()) return by_default;
  if (!found.is_number_integer() || found < 1 || found > most) {
    refuse(key, fmt::format("a whole number from 1 to {}", most));
  }
  return found;
}

double ConfigFile::positive(const char* key, double by_default) const {
  const json found = value(key, by_default);
  if (!found.is_number() || found <= 0) refuse(key, "a positive number");
  return found;
}

ConfigFile ConfigFile::inside(const char* key) const {
  ConfigFile inner = *this;
  inner.settings_ = value(key, json::object());
  if (!inner.settings_.is_object()) refuse(key, "an object");
  return inner;
}

void ConfigFile::require(const json& settings) const {
  for (const auto& [key, expected] : settings.items()) {
    if (value(key.c_str(), expected) != expected) refuse(key.c_str(), expected.dump());
  }
}

void ConfigFile::refuse(const char* key, std::string_view expected) const {
  fail(fmt::format("'{}' is {}, but this program needs {}", key, value(key).dump(), expected));
}

void ConfigFile::fail(std::string_view reason) const {
  throw Error(fmt::format("{}: {}", path_.string(), reason));
}

std::string ConfigFile::text_for_float32() const {
  json settings = settings_;
  for (const char* key : {"dtype", "torch_dtype"}) {
    if (settings.contains(key)) settings[key] = "float32";
  }
  return settings.dump(2) + '\n';
}

}  // namespace hub
