#include <unordered_map>
#include <utility>

#include <lockstep/array/core/saved_names.h>
#include <lockstep/base/fail.h>
#include <lockstep/nn/core/optimizer_state.h>
#include <lockstep/train/state/parameter_names.h>

namespace lockstep::detail {
namespace {

std::string parameter_called(const std::string& name) {
  return name.empty() ? "a parameter that is not saved" : fmt::format("'{}'", name);
}

}  // namespace

void ParameterNames::add_source(const std::string& part, std::function<NamedArrays()> arrays) {
  sources_.emplace(part, std::move(arrays));
}

NamedArrays ParameterNames::with_names(NamedArrays state, const Tensors& parameters) const {
  state[saved_names_key] = pack_names(names_of(parameters));
  return state;
}

NamedArrays ParameterNames::in_order_of(const Tensors& parameters, NamedArrays state) const {
  const auto packed = state.extract(saved_names_key);
  if (packed.empty()) return state;
  const std::vector<std::string> saved = unpack_names(packed.mapped());
  const std::vector<std::string> own = names_of(parameters);
  // Another number of parameters is for the optimizer to refuse.
  if (saved == own || saved.size() != own.size()) return state;

  const std::vector<std::size_t> positions = saved_positions(saved, own);
  for (std::size_t index = 0; index < own.size(); ++index) {
    if (const std::string& theirs = saved[positions[index]]; theirs != own[index]) {
      fail("the state is of {}, but the optimizer has {} instead", parameter_called(theirs),
           parameter_called(own[index]));
    }
  }
  return reorder_optimizer_state(state, positions);
}

std::vector<std::string> ParameterNames::names_of(const Tensors& parameters) const {
  // A tied tensor gets the first of its names in the alphabet, which no order of layers changes.
  std::unordered_map<const void*, std::string> by_address;
  for (const auto& [part, arrays] : sources_) {
    for (const auto& [name, array] : arrays()) {
      if (array.numel() == 0) continue;
      by_address.emplace(array.data(), name.empty() ? part : fmt::format("{}/{}", part, name));
    }
  }
  std::vector<std::string> names;
  for (const Array parameter : parameters) {
    names.push_back(parameter.numel() > 0 ? by_address[parameter.data()] : "");
  }
  return names;
}

}  // namespace lockstep::detail
