#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <tuple>
#include <utility>

#include <lockstep/autograd/tensor.h>

namespace lockstep::train {

enum class Split { train, test };

using NamedTensors = std::map<std::string, Tensor>;

/// Some samples. Unless a collate function has joined them otherwise, they lie along dimension 0.
struct Batch {
  /// The tensors named "inputs" and "targets" become those two members, and the rest are `others`.
  static Batch of(NamedTensors, std::int64_t size);
  /// Any of the tensors, by its name.
  const Tensor& operator[](const std::string& name) const;

  Tensor inputs;
  Tensor targets;
  std::int64_t size = 0;  ///< The number of samples.
  NamedTensors others = {};

  // A batch unpacks as `auto [inputs, targets, size] = batch`.
  template <std::size_t index>
  auto& get() & {
    return std::get<index>(std::tie(inputs, targets, size));
  }
  template <std::size_t index>
  const auto& get() const& {
    return std::get<index>(std::tie(inputs, targets, size));
  }
  template <std::size_t index>
  auto&& get() && {
    return std::move(get<index>());
  }
};

/// Numbered samples, the same on every rank.
class Dataset {
 public:
  virtual ~Dataset() = default;
  virtual std::int64_t size() const = 0;
  /// The samples with these numbers, in this order. There may be none.
  ///
  /// Each Loader calls it on threads of its own, ahead of time, and may discard the result. So it
  /// must keep no state and make no collective call. It may draw from the default generator, which
  /// there is a separate one, set by the loader's seed, the step and the part of the batch.
  virtual Batch batch(std::span<const std::int64_t> indices) const = 0;
  /// If not, a batch of no samples holds no tensors, and Run does not give it to the model.
  virtual bool has_empty_batches() const { return true; }
};

/// The samples from `begin` up to but without `end`, as for holding some out.
std::shared_ptr<Dataset> subset(std::shared_ptr<const Dataset>, std::int64_t begin,
                                std::int64_t end);

}  // namespace lockstep::train

template <>
struct std::tuple_size<lockstep::train::Batch> : std::integral_constant<std::size_t, 3> {};
template <std::size_t index>
struct std::tuple_element<index, lockstep::train::Batch>
    : std::tuple_element<index, std::tuple<lockstep::Tensor, lockstep::Tensor, std::int64_t>> {};
