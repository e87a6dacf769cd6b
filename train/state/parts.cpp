#include <fmt/format.h>

#include <utility>
#include <vector>

#include <lockstep/base/fail.h>
#include <lockstep/comm/group.h>
#include <lockstep/train/state/format.h>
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

Snapshot StateParts::describe() const {
  Snapshot snapshot{.settings = settings_, .parts = part_names()};
  for (const auto& [name, part] : parts_) put_under(name, part.get(), snapshot.arrays);
  for (const auto& [name, value] : values_) {
    put_under(values_part, {{name, value.get()}}, snapshot.arrays);
  }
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

}  // namespace lockstep::detail
