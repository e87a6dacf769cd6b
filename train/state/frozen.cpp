#include <lockstep/array/core/residency.h>
#include <lockstep/base/fail.h>
#include <lockstep/train/core/checksum.h>
#include <lockstep/train/state/frozen.h>

namespace lockstep::detail {
namespace {

constexpr std::string_view checksum_prefix = "__frozen__.";

}  // namespace

StateWithoutFrozen::StateWithoutFrozen(nn::Module& module) : module_(module) {
  for (const Tensor& parameter : module.parameters()) {
    if (parameter.requires_grad() || parameter.numel() == 0) continue;
    const Array values = parameter;
    frozen_.emplace(identity_of(values), Frozen{parameter, values.version()});
  }
}

std::map<std::string, Array> StateWithoutFrozen::state_dict() {
  std::map<std::string, Array> arrays;
  for (const auto& [name, array] : module_.state_dict()) {
    const auto found = frozen_.find(identity_of(array));
    if (found == frozen_.end() || found->second.version != array.version() ||
        found->second.parameter.shape() != array.shape()) {
      arrays[name] = array;
      continue;
    }
    Frozen& frozen = found->second;
    if (!frozen.checksum) frozen.checksum = checksum({frozen.parameter});
    arrays[std::string(checksum_prefix) + name] =
        Array::from_vector<std::int64_t>({*frozen.checksum}, {});
  }
  return arrays;
}

void StateWithoutFrozen::load_state_dict(std::map<std::string, Array> arrays) {
  const std::map<std::string, Array> own = module_.state_dict();
  std::size_t present = 0;
  for (const auto& [name, array] : own) {
    const auto saved = arrays.extract(std::string(checksum_prefix) + name);
    if (saved && saved.mapped().item<std::int64_t>() != checksum({Tensor(array)})) {
      fail(
          "the state leaves out the frozen '{}', which had other values. Load the same weights as "
          "at first",
          name);
    }
    if (!saved && !arrays.contains(name)) fail("'{}' is missing", name);
    if (!saved) ++present;
  }
  if (present == own.size()) return module_.load_state_dict(arrays);
  for (const auto& [name, array] : arrays) {
    if (!own.contains(name)) fail("'{}' is not in the model", name);
  }
  module_.load_matching(arrays);
}

}  // namespace lockstep::detail
