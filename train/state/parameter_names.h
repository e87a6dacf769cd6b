#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include <lockstep/autograd/tensor.h>
#include <lockstep/train/state/snapshot.h>

namespace lockstep::detail {

/// An optimizer knows its parameters only by position. This finds their names among the modules and
/// tensors of a saved state, and matches the optimizer's state by them.
class ParameterNames {
 public:
  /// `arrays` share the memory of the part's tensors. A lone tensor has an empty name.
  void add_source(const std::string& part, std::function<NamedArrays()> arrays);

  /// The state of an optimizer of `parameters`, with their names added.
  NamedArrays with_names(NamedArrays state, const Tensors& parameters) const;
  /// The reverse, for an optimizer that may list them in another order. It refuses a state of other
  /// parameters. One that was saved without names stays in its order.
  NamedArrays in_order_of(const Tensors& parameters, NamedArrays state) const;

 private:
  /// As "PART/NAME", or empty for a tensor that no source holds.
  std::vector<std::string> names_of(const Tensors&) const;

  std::map<std::string, std::function<NamedArrays()>> sources_;
};

}  // namespace lockstep::detail
