// What a program has added to its saved state, and how each piece is read and restored.
#pragma once

#include <functional>
#include <map>
#include <set>
#include <string>
#include <vector>

#include <lockstep/nn/optimizer.h>
#include <lockstep/train/state/snapshot.h>

namespace lockstep::detail {

class StateParts {
 public:
  template <class Contents>
  struct Access {
    std::function<Contents()> get;
    std::function<void(const Contents&)> set;
  };
  struct Part : Access<NamedArrays> {
    /// For a DistributedDataParallel, whose history refers to the model as it is once loaded.
    bool loads_last = false;
  };

  void add_part(const std::string& name, Part);
  /// Values are single arrays, which share the part "values".
  void add_value(const std::string& name, Access<Array>);
  void add_setting(const std::string& name, const std::string& value);
  /// As a Snapshot names it.
  static std::string name_of_value(const std::string& name);

  /// What this rank holds now. The arrays may share the parts' memory.
  Snapshot describe() const;
  /// Refuses other settings, parts or values than this program's, and lists every difference.
  void require_fit(const Snapshot& saved) const;
  /// Loads all the parts. An error's message starts with `source`.
  void restore(const NamedArrays&, const std::string& source) const;

 private:
  void require_new(const std::string& name) const;
  std::set<std::string> part_names() const;

  std::map<std::string, Part> parts_;
  std::map<std::string, Access<Array>> values_;
  std::map<std::string, std::string> settings_;
};

/// An optimizer knows its parameters only by position. This finds their names among the modules and
/// tensors of a saved state, and matches the optimizer's state by them.
class ParameterNames {
 public:
  /// `arrays` share the memory of the part's tensors. A lone tensor has an empty name.
  void add_source(const std::string& part, std::function<NamedArrays()> arrays) {
    sources_.emplace(part, std::move(arrays));
  }

  /// The arrays of all those parts, as a Snapshot would name them.
  NamedArrays arrays_of_sources() const;

  /// The state of an optimizer of `parameters`, with their names added.
  NamedArrays with_names(NamedArrays state, const Tensors& parameters);
  /// The reverse, for an optimizer that may list them in another order. It refuses a state of other
  /// parameters. One that was saved without names stays in its order.
  NamedArrays in_order_of(const Tensors& parameters, NamedArrays state) const;

 private:
  /// As "PART/NAME", or empty for a tensor that no source holds.
  std::vector<std::string> names_of(const Tensors& parameters) const;

  std::map<std::string, std::function<NamedArrays()>> sources_;
  /// The packed names, by the addresses of the parameters, since every step's mark needs them.
  std::map<std::vector<const void*>, Array> known_;
};

}  // namespace lockstep::detail
