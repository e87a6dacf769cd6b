// The arguments of one step of a trace, as the types that Lockstep's functions take.
#pragma once

#include <nlohmann/json.hpp>

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include <lockstep/autograd/tensor.h>

namespace lockstep::opinfo {

using nlohmann::json;
using std::int64_t;

/// Lockstep has no overload or option for this.
struct Inexpressible : std::runtime_error {
  using runtime_error::runtime_error;
};

inline void need(bool condition, const std::string& what) {
  if (!condition) throw Inexpressible(what);
}

inline Dtype dtype_named(const std::string& name) {
  for (int number = 0; number <= static_cast<int>(Dtype::float64); ++number) {
    if (to_string(static_cast<Dtype>(number)) == name) return static_cast<Dtype>(number);
  }
  need(name == "bool", name);
  return Dtype::boolean;
}

/// One argument, which converts to whatever the parameter is.
struct Arg {
  Arg operator[](const std::string& key) const { return {key, value.at(key), registers}; }
  Arg item(std::size_t index) const { return {name, value.at(index), registers}; }
  bool given() const { return !value.is_null(); }
  bool is_tensor() const { return value.contains("register"); }
  bool flag() const { return value.is_boolean() ? value.get<bool>() : given() && real() != 0; }
  std::string text() const { return value; }
  Dtype dtype() const { return dtype_named(value.is_string() ? text() : "no dtype"); }

  operator Tensor() const {
    need(is_tensor() || !given(), name + " as a number");
    return given() ? registers.at(value["register"]) : Tensor();
  }
  Tensor tensor() const { return *this; }
  Tensor input() const { return (*this)["input"]; }
  Tensors tensors() const {
    Tensors all;
    for (std::size_t index = 0; index < value.size(); ++index) all.push_back(item(index));
    return all;
  }
  args::Number number() const {
    need(!is_tensor(), name + " as a tensor");
    need(given(), name + "=None");
    if (value.is_boolean()) return value.get<bool>();
    if (value.is_number_integer()) return value.get<int64_t>();
    return value.is_number() ? value.get<double>() : std::stod(value.at("real").get<std::string>());
  }
  double real() const { return number().real; }
  std::optional<double> maybe_real() const {
    return given() ? std::optional(real()) : std::nullopt;
  }
  std::vector<int64_t> list() const {
    need(!value.is_string(), name + " as a word");
    if (!value.is_array()) return {number().integer};
    std::vector<int64_t> all(value.size());
    for (std::size_t index = 0; index < all.size(); ++index) all[index] = item(index).integer();
    return all;
  }
  int64_t integer() const {
    const std::vector<int64_t> all = list();
    need(all.size() == 1, name + " as a list");
    return all[0];
  }
  int dim() const { return static_cast<int>(integer()); }
  Shape shape() const { return Shape(list()); }
  args::Size2d pair() const {
    const std::vector<int64_t> all = list();
    need(all.size() == 1 || all.size() == 2, name + " of that length");
    return {all.front(), all.back()};
  }
  args::Size3d triple() const {
    const std::vector<int64_t> all = list();
    need(all.size() == 1 || all.size() == 3, name + " of that length");
    return {all.front(), all[all.size() / 2], all.back()};
  }
  /// As an int64, a Size2d or a Size3d.
  template <class Size>
  Size sizes() const {
    if constexpr (std::is_integral_v<Size>) {
      return integer();
    } else if constexpr (std::is_same_v<Size, args::Size2d>) {
      return pair();
    } else {
      return triple();
    }
  }
  template <class Choice>
  Choice choice(const std::map<std::string, Choice>& by_name) const {
    need(value.is_string() && by_name.contains(text()), name + "=" + value.dump());
    return by_name.at(text());
  }

  std::string name;
  const json& value;
  const Tensors& registers;
};

}  // namespace lockstep::opinfo
