#include <algorithm>
#include <functional>
#include <ranges>

#include <lockstep/autograd/engine/tensor_impl.h>
#include <lockstep/autograd/ops.h>
#include <lockstep/base/hash.h>
#include <lockstep/nn/core/optimizer_state.h>
#include <lockstep/reducer/ddp/synchronizer.h>
#include <lockstep/reducer/sharded/atomic_step.h>
#include <lockstep/train/core/collectives.h>
#include <lockstep/train/state/step_mark.h>

namespace lockstep::detail {

bool StepMark::is_intact() const {
  return is_whole &&
         std::ranges::equal(replicated.arrays | std::views::values, versions, {}, &Array::version);
}

bool StepMark::has_nan_weights() const {
  return std::ranges::any_of(weights, [](const Array& array) {
    // A sum takes one quick pass, and is NaN if any of its terms is.
    return isnan(Tensor(array).sum()).item<bool>() && isnan(Tensor(array)).any().item<bool>();
  });
}

Snapshot StepMark::to_snapshot() const {
  Snapshot snapshot = replicated;
  snapshot.arrays.merge(unpack_arrays(own));
  for (const auto& [name, ids] : *generator_ids) {
    const std::uint64_t shift =
        snapshot.arrays.at(name).item<std::int64_t>() - static_cast<std::uint64_t>(ids[rank]);
    for (int other = 0; other < snapshot.ranks; ++other) {
      const Array id =
          Array::from_vector<std::int64_t>({static_cast<std::int64_t>(ids[other] + shift)}, {});
      (other == 0 ? snapshot.arrays[name] : snapshot.differences[own_array_name(other, name)]) = id;
    }
  }
  return snapshot;
}

void StepMarker::add_wrapper(const std::string& part, Synchronizer& wrapper) {
  // A wrapper of fewer ranks keeps its module the same on those alone.
  if (wrapper.group().size() != group_.size()) return;
  wrappers_.push_back(&wrapper);
  replicated_parts_.insert(part);
}

void StepMarker::add_optimizer(const std::string& part, const optim::Optimizer& optimizer) {
  optimizers_.emplace(part, &optimizer);
  replicated_parts_.insert(part);
}

void StepMarker::add_generator(const std::string& part) {
  for (const char* name : {"/seed", "/stream"}) generator_id_names_.push_back(part + name);
}

void StepMarker::add_replicated_value(const std::string& name) {
  replicated_values_.insert(StateParts::name_of_value(name));
}

std::unordered_set<const void*> StepMarker::find_replicated(StepMark& mark) {
  std::unordered_set<const void*> addresses;
  for (Synchronizer* wrapper : wrappers_) {
    for (const ParameterSink& sink : wrapper->sinks()) {
      addresses.insert(mark.weights.emplace_back(array_of(sink.parameter())).data());
    }
    // A large buffer that the last step has left alone is most likely a constant, such as a mask.
    for (const ReplicatedBuffer& buffer : wrapper->buffers()) {
      constexpr std::size_t large = 64 << 10;
      if (buffer.values.nbytes() < large) continue;
      const auto [known, is_new] =
          buffer_versions_.try_emplace(buffer.values.data(), buffer.values.version());
      if (!is_new && known->second == buffer.values.version())
        addresses.insert(buffer.values.data());
      if (known->second != buffer.values.version()) known->second = UINT64_MAX;
    }
  }
  return addresses;
}

std::int64_t StepMarker::digest_of(const NamedArrays& own) {
  if (!generator_ids_) {
    GeneratorIds ids;
    for (const std::string& name : generator_id_names_)
      ids[name] = all_gather_number(group_, own.at(name).item<std::int64_t>());
    generator_ids_ = std::make_shared<const GeneratorIds>(std::move(ids));
  }
  std::uint64_t digest = 0;
  for (const auto& [name, array] : own) {
    const auto ids = generator_ids_->find(name);
    digest = digest_with(digest, ids == generator_ids_->end()
                                     ? hash_of_array(array)
                                     : array.item<std::int64_t>() -
                                           static_cast<std::uint64_t>(ids->second[group_.rank()]));
  }
  return static_cast<std::int64_t>(digest >> 1);
}

StepMark StepMarker::mark(std::int64_t step, const StateParts& parts, bool ranks_are_alike,
                          bool is_needed) {
  StepMark mark{.divergences = divergences_found(), .rank = group_.rank()};
  {
    const SharedStateView without_gathering(ranks_are_alike, is_needed);
    mark.replicated = parts.describe();
    mark.is_whole = without_gathering.is_whole;
  }
  mark.replicated.step = step;
  mark.replicated.ranks = group_.size();

  NamedArrays& arrays = mark.replicated.arrays;
  if (has_sharded_arrays(arrays)) {
    arrays.clear();
    mark.is_whole = false;
    mark.is_fully_sharded = true;
    return mark;
  }
  NamedArrays own;
  const std::unordered_set<const void*> addresses = find_replicated(mark);
  for (const auto& [part, optimizer] : optimizers_) {
    const Tensors parameters = optimizer->parameters();
    for (std::size_t index = 0; index < parameters.size(); ++index) {
      if (addresses.contains(array_of(parameters[index]).data())) continue;
      const std::string prefix = part + '/' + state_prefix(index);
      for (auto entry = arrays.lower_bound(prefix);
           entry != arrays.end() && entry->first.starts_with(prefix);)
        own.insert(arrays.extract(entry++));
    }
  }
  for (auto next = arrays.begin(); next != arrays.end();) {
    const auto entry = next++;
    const auto& [name, array] = *entry;
    if (addresses.contains(array.data()) ||
        replicated_parts_.contains(name.substr(0, name.find('/'))) ||
        replicated_values_.contains(name)) {
      mark.versions.push_back(array.version());
    } else {
      own.insert(arrays.extract(entry));
    }
  }
  for (auto& [name, array] : own) array = array.to(Device());
  mark.own = pack_arrays(own);
  mark.own_digest = digest_of(own);
  mark.generator_ids = generator_ids_;
  return mark;
}

}  // namespace lockstep::detail
