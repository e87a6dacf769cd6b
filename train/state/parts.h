#pragma once

#include <functional>
#include <map>
#include <set>
#include <string>

#include <lockstep/train/state/snapshot.h>

namespace lockstep::detail {

/// What a program has added to its saved state: how to read each piece, and how to restore it.
class StateParts {
 public:
  template <class Contents>
  struct Access {
    std::function<Contents()> get;
    std::function<void(const Contents&)> set;
  };
  struct Part : Access<NamedArrays> {
    /// For a wrapper, whose history speaks of the model as it is once loaded.
    bool loads_last = false;
  };

  void add_part(const std::string& name, Part);
  /// Values are single arrays, which share the part "values".
  void add_value(const std::string& name, Access<Array>);
  void add_setting(const std::string& name, const std::string& value);

  /// What this rank holds now. The arrays may share the parts' memory.
  Snapshot describe() const;
  /// Refuses other settings, parts or values than this program's, and lists every difference.
  void require_fit(const Snapshot&) const;
  /// An error starts with `source`.
  void restore(const NamedArrays&, const std::string& source) const;

 private:
  void require_new(const std::string& name) const;
  std::set<std::string> part_names() const;

  std::map<std::string, Part> parts_;
  std::map<std::string, Access<Array>> values_;
  std::map<std::string, std::string> settings_;
};

}  // namespace lockstep::detail
