#include <fmt/format.h>

#include <unordered_map>

#include <lockstep/array/core/residency.h>
#include <lockstep/array/core/saved_names.h>
#include <lockstep/base/fail.h>
#include <lockstep/nn/core/optimizer_state.h>
#include <lockstep/train/state/parts.h>

namespace lockstep::detail {
namespace {

constexpr const char* values_part = "values";

template <class Map>
std::set<std::string> names_in(const Map& map) {
  std::set<std::string> names;
  for (const auto& entry : map) names.insert(entry.first);
  return names;
}

void compare_names(const std::set<std::string>& saved, const std::set<std::string>& own,
                   std::vector<std::string>& differences) {
  for (const std::string& name : saved) {
    if (!own.contains(name)) differences.push_back(fmt::format("only the state has '{}'", name));
  }
  for (const std::string& name : own) {
    if (!saved.contains(name)) differences.push_back(fmt::format("only this run has '{}'", name));
  }
}

template <class Contents>
void restore_one(const std::string& source, const std::string& name,
                 const StateParts::Access<Contents>& access, const Contents& contents) {
  try {
    access.set(contents);
  } catch (const GroupError&) {
    throw;
  } catch (const Error& error) {
    fail("{}: '{}' does not fit this run: {}", source, name, error.what());
  }
}

std::string parameter_called(const std::string& name) {
  return name.empty() ? "a parameter that is not saved" : fmt::format("'{}'", name);
}

}  // namespace

void StateParts::add_part(const std::string& name, Part part) {
  require_new(name);
  parts_.emplace(name, std::move(part));
}

void StateParts::add_value(const std::string& name, Access<Array> access) {
  require_new(name);
  values_.emplace(name, std::move(access));
}

void StateParts::add_setting(const std::string& name, const std::string& value) {
  if (!settings_.emplace(name, value).second) fail("SavedState: '{}' is given twice", name);
}

std::string StateParts::name_of_value(const std::string& name) {
  return fmt::format("{}/{}", values_part, name);
}

Snapshot StateParts::describe() const {
  Snapshot snapshot{.settings = settings_, .parts = part_names()};
  for (const auto& [name, part] : parts_) put_under(name, part.get(), snapshot.arrays);
  for (const auto& [name, value] : values_)
    snapshot.arrays.emplace(name_of_value(name), value.get());
  for (const auto& [name, array] : snapshot.arrays) {
    if (!array.defined()) fail("SavedState: '{}' is undefined", name);
  }
  return snapshot;
}

void StateParts::require_fit(const Snapshot& saved) const {
  std::vector<std::string> differences;
  for (const auto& [name, value] : saved.settings) {
    if (const auto own = settings_.find(name); own != settings_.end() && own->second != value) {
      differences.push_back(fmt::format("{} was {} and is now {}", name, value, own->second));
    }
  }
  compare_names(names_in(saved.settings), names_in(settings_), differences);
  compare_names(saved.parts, part_names(), differences);
  compare_names(names_in(arrays_under(values_part, saved.arrays)), names_in(values_), differences);
  if (differences.empty()) return;
  throw Error(fmt::format("it does not fit this run: {}", fmt::join(differences, "; ")));
}

void StateParts::restore(const NamedArrays& arrays, const std::string& source) const {
  const NamedArrays values = arrays_under(values_part, arrays);
  for (const auto& [name, value] : values_) restore_one(source, name, value, values.at(name));
  for (const bool last : {false, true}) {
    for (const auto& [name, part] : parts_) {
      if (part.loads_last == last) restore_one(source, name, part, arrays_under(name, arrays));
    }
  }
}

void StateParts::require_new(const std::string& name) const {
  if (!is_part_name(name)) {
    fail("SavedState: the name '{}' is not 1 to 100 letters, digits, - and _", name);
  }
  if (name == values_part || parts_.contains(name) || values_.contains(name)) {
    fail("SavedState: the name '{}' is taken", name);
  }
}

std::set<std::string> StateParts::part_names() const {
  std::set<std::string> names = names_in(parts_);
  if (!values_.empty()) names.insert(values_part);
  return names;
}

NamedArrays ParameterNames::arrays_of_sources() const {
  NamedArrays all;
  for (const auto& [part, arrays] : sources_) put_under(part, arrays(), all);
  return all;
}

NamedArrays ParameterNames::with_names(NamedArrays state, const Tensors& parameters) {
  std::vector<const void*> addresses;
  for (const Array parameter : parameters) addresses.push_back(identity_of(parameter));
  Array& packed = known_[addresses];
  if (!packed.defined()) packed = pack_names(names_of(parameters));
  state[saved_names_key] = packed;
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
      by_address.emplace(identity_of(array),
                         name.empty() ? part : fmt::format("{}/{}", part, name));
    }
  }
  std::vector<std::string> names;
  for (const Array parameter : parameters) {
    names.push_back(parameter.numel() > 0 ? by_address[identity_of(parameter)] : "");
  }
  return names;
}

}  // namespace lockstep::detail
