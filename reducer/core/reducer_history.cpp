// What the Reducer has learnt from earlier steps. It can change the order of a sum, and under
// PowerSGD the sum itself, so a run resumes with the same bits only if it is restored.
#include <lockstep/array/core/format.h>
#include <lockstep/array/core/saved_names.h>
#include <lockstep/reducer/core/reducer.h>

namespace lockstep::detail {
namespace {

/// The columns of the array "parameters". Saved states hold them, so they keep their order.
enum Column : std::uint8_t {
  bucket_of,
  place_in_bucket,
  guess,
  overguessed,
  arrival,
  frozen,
  patience,
  column_count
};

/// Only in the state of a Reducer that measured its link.
constexpr const char* measured_size = "bucket_bytes";

using Numbers = std::vector<std::int64_t>;

Numbers numbers_of(const std::map<std::string, Array>& state, const std::string& name,
                   const Shape& shape) {
  const auto found = state.find(name);
  if (found == state.end()) fail("'{}' is missing", name);
  if (found->second.shape() != shape || found->second.dtype() != Dtype::int64) {
    fail("'{}' is {} {}, but this module needs int64 {}", name, found->second.dtype(),
         found->second.shape(), shape);
  }
  return found->second.to_vector<std::int64_t>();
}

std::vector<std::string> row_names(std::span<const NamedArray> parameters) {
  std::vector<std::string> names;
  for (const NamedArray& parameter : parameters) names.push_back(parameter.name);
  return names;
}

/// The array "parameters", with its rows in the present order of the parameters.
Numbers table_from(const std::map<std::string, Array>& state,
                   std::span<const NamedArray> parameters) {
  Numbers saved = numbers_of(state, "parameters", {std::ssize(parameters), column_count});
  const auto names = state.find(saved_names_key);
  if (names == state.end()) return saved;
  Numbers table;
  for (const std::size_t row :
       saved_positions(unpack_names(names->second), row_names(parameters))) {
    const auto numbers = std::span(saved).subspan(row * column_count, column_count);
    table.insert(table.end(), numbers.begin(), numbers.end());
  }
  return table;
}

Layout layout_from(const Numbers& table, std::span<const NamedArray> parameters) {
  std::map<std::pair<std::int64_t, std::int64_t>, std::size_t> by_place;
  for (std::size_t index = 0; index < parameters.size(); ++index) {
    const std::int64_t* row = &table[index * column_count];
    if (row[bucket_of] < 0) continue;
    if (!by_place.try_emplace({row[bucket_of], row[place_in_bucket]}, index).second) {
      fail("'{}' shares its slot with another parameter", parameters[index].name);
    }
  }
  Layout layout;
  std::int64_t last_bucket = -1;
  for (const auto& [place, index] : by_place) {
    if (std::exchange(last_bucket, place.first) != place.first) layout.emplace_back();
    layout.back().push_back(index);
    if (parameters[index].values.dtype() != parameters[layout.back()[0]].values.dtype()) {
      fail("'{}' is in a bucket of another dtype", parameters[index].name);
    }
  }
  return layout;
}

}  // namespace

std::map<std::string, Array> Reducer::history() const {
  Numbers table;
  for (const Entry& entry : entries_) {
    table.insert(table.end(), {-1, -1, entry.nested_guess, entry.steps_overguessed,
                               static_cast<std::int64_t>(entry.last_arrival), entry.steps_frozen,
                               entry.patience});
  }
  for (std::int64_t bucket = 0; bucket < std::ssize(layout_); ++bucket) {
    for (std::int64_t place = 0; place < std::ssize(layout_[bucket]); ++place) {
      std::int64_t* row = &table[layout_[bucket][place] * column_count];
      row[bucket_of] = bucket;
      row[place_in_bucket] = place;
    }
  }
  const Numbers counters{synchronisations_, follows_arrival_order_,
                         static_cast<std::int64_t>(arrivals_)};
  const Numbers expectations = buffers_.expectations();
  std::map<std::string, Array> state{
      {"parameters", Array::from_vector(table, {std::ssize(entries_), column_count})},
      {saved_names_key, pack_names(row_names(parameters_))},
      {"buffers", Array::from_vector(expectations, {std::ssize(expectations)})},
      {"counters", Array::from_vector(counters, {3})}};
  if (measures_link_) {
    state[measured_size] =
        Array::from_vector(Numbers{static_cast<std::int64_t>(bucket_bytes_)}, {});
  }
  if (power_sgd_) power_sgd_->save(state);
  return state;
}

void Reducer::restore_history(const std::map<std::string, Array>& state) {
  Numbers table;
  Numbers expectations;
  Numbers counters;
  Layout layout;
  std::size_t bucket_bytes = bucket_bytes_;
  std::optional<PowerSgd> power_sgd;
  std::string complaint;
  try {
    if (sums_held_ > 0) fail("some gradients have not been synchronised");
    table = table_from(state, parameters_);
    expectations = numbers_of(state, "buffers", {static_cast<std::int64_t>(buffers_.size())});
    counters = numbers_of(state, "counters", {3});
    layout = layout_from(table, parameters_);
    if (measures_link_ && state.contains(measured_size)) {
      bucket_bytes = numbers_of(state, measured_size, {})[0];
    }
    if (power_sgd_) power_sgd = power_sgd_->restored_from(state);
  } catch (const Error& error) {
    complaint = error.what();
  }
  if (const auto fault = first_complaint(group_, complaint, "cannot load it")) {
    fail("DistributedDataParallel::load_state_dict: {}", *fault);
  }
  std::vector<std::string> lines{fmt::format("buckets of {} bytes", bucket_bytes)};
  for (const auto& members : layout) {
    for (const std::size_t member : members) {
      lines.push_back(
          fmt::format("'{}' in bucket {}", parameters_[member].name, &members - layout.data()));
    }
  }
  require_same_model("DistributedDataParallel::load_state_dict", group_, lines, "");

  for (std::size_t index = 0; index < entries_.size(); ++index) {
    const std::int64_t* row = &table[index * column_count];
    Entry& entry = entries_[index];
    entry.nested_guess = static_cast<int>(row[guess]);
    entry.steps_overguessed = static_cast<int>(row[overguessed]);
    entry.last_arrival = row[arrival];
    entry.steps_frozen = row[frozen];
    entry.patience = row[patience];
  }
  buffers_.restore(expectations);
  synchronisations_ = counters[0];
  follows_arrival_order_ = counters[1] != 0;
  arrivals_ = counters[2];
  bucket_bytes_ = bucket_bytes;
  power_sgd_ = std::move(power_sgd);
  if (layout != layout_) adopt(std::move(layout));
}

}  // namespace lockstep::detail
