#include <algorithm>
#include <cmath>
#include <utility>

#include <lockstep/array/backend/compute.h>
#include <lockstep/array/core/format.h>
#include <lockstep/base/hash.h>
#include <lockstep/base/timeline.h>
#include <lockstep/comm/core/staging.h>
#include <lockstep/reducer/exchange/power_sgd.h>

namespace lockstep::detail {
namespace {

// Names in saved states
constexpr const char* saver_name = "powersgd.saved_by";
std::string error_name(const std::string& parameter) { return "powersgd.error." + parameter; }
std::string basis_name(const std::string& parameter) { return "powersgd.basis." + parameter; }

bool is_all_finite(const Array& array) {
  const Array wide = array.to(Device()).to(Dtype::float64).contiguous();
  const std::span<const double> values(wide.data<double>(), wide.numel());
  return std::ranges::all_of(values, [](double value) { return std::isfinite(value); });
}

/// Cuts an array of `shape` off the front of `flat`.
Array take_front(Array& flat, const Shape& shape) {
  const Array front = flat.slice(0, 0, shape.numel());
  flat = flat.slice(0, shape.numel(), flat.numel());
  return front.reshape(shape);
}

}  // namespace

/// One gradient, and its places in the two exchanges.
struct PowerSgd::Parcel {
  HostCopy copy;
  const LowRank* memory = nullptr;  ///< Null if it travels whole, in the first.
  Array values;
  Array first;
  Array second;
  Array own_second;  ///< Before the exchange.
};

PowerSgd::PowerSgd(std::vector<NamedArray> parameters, int rank, Group group)
    : parameters_(std::move(parameters)),
      rank_(rank),
      group_(std::move(group)),
      memories_(parameters_.size()) {}

std::optional<Shape> PowerSgd::matrix_shape(std::size_t parameter) const {
  const Array& values = parameters_[parameter].values;
  if (!carries(values) || values.dim() < 2 || values.numel() == 0) return std::nullopt;
  const Shape shape{values.size(0), values.numel() / values.size(0)};
  if (2 * rank_ * (shape[0] + shape[1]) > values.numel()) return std::nullopt;
  return shape;
}

LowRank& PowerSgd::memory_of(std::size_t parameter, const Shape& matrix) {
  std::optional<LowRank>& memory = memories_[parameter];
  return memory ? *memory : memory.emplace(matrix, rank_, digest_with(0, parameter));
}

std::vector<PowerSgd::Parcel> PowerSgd::lay_out(const Step& step, Array& first, Array& second) {
  std::int64_t first_length = 0;
  std::int64_t second_length = 0;
  for (const auto& [parameter, values] : step.gradients) {
    const std::optional<Shape> matrix = matrix_shape(parameter);
    first_length += matrix ? rank_ * (*matrix)[0] : values.numel();
    second_length += matrix ? rank_ * (*matrix)[1] : 0;
  }
  Array rest_of_first = first = Array::empty({first_length});
  Array rest_of_second = second = Array::empty({second_length});

  std::vector<Parcel> parcels;
  for (const auto& [parameter, values] : step.gradients) {
    Parcel& parcel = parcels.emplace_back(Parcel{HostCopy({values, step.ready})});
    const std::optional<Shape> matrix = matrix_shape(parameter);
    parcel.values = parcel.copy.values().reshape(matrix.value_or(values.shape()));
    parcel.first = take_front(rest_of_first, matrix ? Shape{rank_, (*matrix)[0]} : values.shape());
    if (!matrix) continue;
    parcel.memory = &memory_of(parameter, *matrix);
    parcel.second = take_front(rest_of_second, {rank_, (*matrix)[1]});
  }
  return parcels;
}

void PowerSgd::reduce(const Step& step) {
  const Span span(SpanKind::background, "bucket", "PowerSGD");
  Array first;
  Array second;
  std::vector<Parcel> parcels = lay_out(step, first, second);
  const Array share = constant_beside(first, step.share);
  for (const Parcel& parcel : parcels) {
    if (parcel.memory != nullptr) {
      parcel.memory->find_left(parcel.values, static_cast<float>(step.share), parcel.first);
    } else {
      map_into("PowerSGD", parcel.first, functor::Mul{}, parcel.values, share);
    }
  }
  group_.all_reduce(first);

  for (Parcel& parcel : parcels) {
    if (parcel.memory == nullptr) continue;
    LowRank::find_right(parcel.values, parcel.first, parcel.second);
    parcel.own_second = parcel.second.clone();
  }
  group_.all_reduce(second);

  const bool learns = is_all_finite(first) && is_all_finite(second) &&
                      std::ranges::all_of(step.others, is_all_finite);
  for (const auto& [copy, memory, values, left, right, own_right] : parcels) {
    if (memory != nullptr && learns) memory->learn(values, left, own_right, right);
    memory != nullptr ? LowRank::expand(left, right, values) : values.copy_(left);
    copy.write_back();
  }
}

void PowerSgd::save(State& state) const {
  state[saver_name] = Array::from_vector<std::int64_t>({group_.rank()}, {});
  for (std::size_t index = 0; index < memories_.size(); ++index) {
    const std::optional<LowRank>& memory = memories_[index];
    if (!memory) continue;
    state[error_name(parameters_[index].name)] = memory->error.clone();
    state[basis_name(parameters_[index].name)] = memory->basis.clone();
  }
}

PowerSgd PowerSgd::restored_from(const State& state) const {
  PowerSgd restored(parameters_, static_cast<int>(rank_), group_);
  const auto saver = state.find(saver_name);
  const bool is_own = saver != state.end() && saver->second.item<int>() == group_.rank();
  for (std::size_t index = 0; index < parameters_.size(); ++index) {
    const std::optional<Shape> matrix = matrix_shape(index);
    const auto error = state.find(error_name(parameters_[index].name));
    const auto basis = state.find(basis_name(parameters_[index].name));
    if (!matrix || error == state.end() || basis == state.end()) continue;
    if (error->second.shape() != *matrix || !carries(error->second)) {
      fail("'{}' is {} {}, but this module needs float32 {}", error->first, error->second.dtype(),
           error->second.shape(), *matrix);
    }
    const LowRank& memory = restored.memory_of(index, *matrix);
    if (is_own) memory.error.copy_(error->second);
    // With another rank of approximation, the iteration starts afresh.
    if (basis->second.shape() == memory.basis.shape()) memory.basis.copy_(basis->second);
  }
  return restored;
}

}  // namespace lockstep::detail
