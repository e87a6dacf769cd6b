#include <utility>

#include <lockstep/array/core/format.h>
#include <lockstep/array/core/saved_names.h>
#include <lockstep/reducer/core/history.h>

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

History::State History::save(std::span<const NamedArray> parameters, bool was_measured) const {
  Numbers table;
  for (std::size_t index = 0; index < parameters.size(); ++index) {
    const LayoutPlanner::Usage& usage = planner.usages[index];
    table.insert(table.end(), {-1, -1, guesses[index].guess, guesses[index].steps_too_high,
                               static_cast<std::int64_t>(usage.last_arrival), usage.steps_frozen,
                               usage.patience});
  }
  for (std::int64_t bucket = 0; bucket < std::ssize(layout); ++bucket) {
    for (std::int64_t place = 0; place < std::ssize(layout[bucket]); ++place) {
      std::int64_t* row = &table[layout[bucket][place] * column_count];
      row[bucket_of] = bucket;
      row[place_in_bucket] = place;
    }
  }
  const Numbers counters{synchronisations, planner.follows_arrivals,
                         static_cast<std::int64_t>(planner.arrivals)};
  State state{
      {"parameters", Array::from_vector(table, {std::ssize(parameters), column_count})},
      {saved_names_key, pack_names(row_names(parameters))},
      {"buffers", Array::from_vector(buffer_expectations, {std::ssize(buffer_expectations)})},
      {"counters", Array::from_vector(counters, {3})}};
  if (was_measured) {
    state[measured_size] =
        Array::from_vector(Numbers{static_cast<std::int64_t>(planner.bucket_bytes)}, {});
  }
  return state;
}

History History::load(const State& state, std::span<const NamedArray> parameters,
                      std::size_t buffers, const LayoutPlanner& present) {
  History history;
  const Numbers table = table_from(state, parameters);
  history.buffer_expectations = numbers_of(state, "buffers", {static_cast<std::int64_t>(buffers)});
  const Numbers counters = numbers_of(state, "counters", {3});
  history.layout = layout_from(table, parameters);
  history.synchronisations = counters[0];
  history.planner.follows_arrivals = counters[1] != 0;
  history.planner.arrivals = counters[2];
  history.planner.bucket_bytes = present.measures_link() && state.contains(measured_size)
                                     ? numbers_of(state, measured_size, {})[0]
                                     : present.state().bucket_bytes;
  for (std::size_t index = 0; index < parameters.size(); ++index) {
    const std::int64_t* row = &table[index * column_count];
    history.guesses.push_back({static_cast<int>(row[guess]), static_cast<int>(row[overguessed])});
    history.planner.usages.push_back(
        {static_cast<std::uint64_t>(row[arrival]), row[frozen], row[patience]});
  }
  return history;
}

std::vector<std::string> History::describe_layout(std::span<const NamedArray> parameters) const {
  std::vector<std::string> lines{fmt::format("buckets of {} bytes", planner.bucket_bytes)};
  for (std::size_t bucket = 0; bucket < layout.size(); ++bucket) {
    for (const std::size_t member : layout[bucket]) {
      lines.push_back(fmt::format("'{}' in bucket {}", parameters[member].name, bucket));
    }
  }
  return lines;
}

}  // namespace lockstep::detail
