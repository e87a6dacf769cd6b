#include <lockstep/array/core/format.h>
#include <lockstep/nn/core/optimizer_state.h>
#include <lockstep/nn/optimizer.h>

namespace lockstep::optim {
namespace {

const Array& saved_array(const std::map<std::string, Array>& arrays, const std::string& name) {
  const auto entry = arrays.find(name);
  if (entry == arrays.end() || !entry->second.defined()) {
    detail::fail("load_state_dict: the optimizer's '{}' is missing", name);
  }
  return entry->second;
}

template <class Element, class Range>
Array list_of(const Range& values) {
  return Array::from_vector<Element>({values.begin(), values.end()}, {std::ssize(values)});
}

}  // namespace

std::map<std::string, Array> Optimizer::state_dict() const {
  std::map<std::string, Array> arrays{{"kind", list_of<std::uint8_t>(kind())}};
  std::vector<std::int64_t> steps;
  for (std::size_t index = 0; index < members_.size(); ++index) {
    const Member& member = members_[index];
    steps.push_back(member.steps);
    arrays[fmt::format("{}.shape", index)] = list_of<std::int64_t>(member.parameter.shape());
    for (const auto& [name, tensor] : member.state) {
      if (tensor.defined()) arrays.emplace(detail::state_prefix(index) + name, tensor);
    }
  }
  arrays["steps"] = list_of<std::int64_t>(steps);
  return arrays;
}

void Optimizer::load_state_dict(const std::map<std::string, Array>& arrays) {
  const auto letters = saved_array(arrays, "kind").to_vector<std::uint8_t>();
  if (const std::string saved(letters.begin(), letters.end()); saved != kind()) {
    detail::fail("load_state_dict: the state is of {}, but the optimizer is {}", saved, kind());
  }
  const auto steps = saved_array(arrays, "steps").to_vector<std::int64_t>();
  if (steps.size() != members_.size()) {
    detail::fail("load_state_dict: the state is of {} parameters, but the optimizer has {}",
                 steps.size(), members_.size());
  }

  std::vector<Member> loaded;
  for (std::size_t index = 0; index < members_.size(); ++index) {
    Member member{members_[index].parameter, members_[index].group, steps[index]};
    const Shape own = member.parameter.shape();
    const Shape shape(
        saved_array(arrays, fmt::format("{}.shape", index)).to_vector<std::int64_t>());
    if (shape != own) {
      detail::fail("load_state_dict: parameter {} has shape {}, but the optimizer's has {}", index,
                   shape, own);
    }
    for (const auto& [name, array] : detail::state_of_parameter(arrays, index)) {
      member.state[name.substr(detail::state_prefix(index).size())] =
          Tensor(array.to(member.parameter.device()).clone());
    }
    if (!detail::has_master_weights(member.parameter.dtype())) {
      member.state.erase(detail::master_name);
    }
    loaded.push_back(std::move(member));
  }
  members_ = std::move(loaded);
}

}  // namespace lockstep::optim

namespace lockstep::detail {

std::map<std::string, Array> reorder_optimizer_state(const std::map<std::string, Array>& arrays,
                                                     std::span<const std::size_t> positions) {
  std::map<std::string, Array> rest = arrays;
  std::map<std::string, Array> reordered;
  const auto carry_over = [&](const std::string& from, const std::string& to) {
    if (const auto entry = rest.extract(from)) reordered[to] = entry.mapped();
  };
  carry_over("kind", "kind");
  carry_over("steps", "steps");
  for (std::size_t index = 0; index < positions.size(); ++index) {
    const std::size_t saved = positions[index];
    carry_over(fmt::format("{}.shape", saved), fmt::format("{}.shape", index));
    for (const auto& [name, array] : state_of_parameter(arrays, saved)) {
      carry_over(name, state_prefix(index) + name.substr(state_prefix(saved).size()));
    }
  }
  if (!rest.empty()) {
    fail(
        "its parameters are in another order than when it was saved, and '{}' cannot follow them, "
        "since it is kept outside Update::state",
        rest.begin()->first);
  }
  const auto saved_steps = optim::saved_array(arrays, "steps").to_vector<std::int64_t>();
  std::vector<std::int64_t> steps;
  for (const std::size_t saved : positions) steps.push_back(saved_steps.at(saved));
  reordered["steps"] = optim::list_of<std::int64_t>(steps);
  return reordered;
}

}  // namespace lockstep::detail
