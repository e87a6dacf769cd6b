// What the Reducer has learnt from earlier steps. It never changes a mean, but it can change the
// order of a sum, so a run resumes with the same bits only if it is restored.
#include <lockstep/array/fail.h>
#include <lockstep/reducer/reducer.h>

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
  return {{"parameters", Array::from_vector(table, {std::ssize(entries_), column_count})},
          {"buffers", Array::from_vector(expectations, {std::ssize(expectations)})},
          {"counters", Array::from_vector(counters, {3})}};
}

void Reducer::restore_history(const std::map<std::string, Array>& state) {
  Numbers table;
  Numbers expectations;
  Numbers counters;
  Layout layout;
  std::string complaint;
  try {
    if (sums_held_ > 0) fail("some gradients have not been synchronised");
    table = numbers_of(state, "parameters", {std::ssize(entries_), column_count});
    expectations = numbers_of(state, "buffers", {static_cast<std::int64_t>(buffers_.size())});
    counters = numbers_of(state, "counters", {3});
    layout = layout_from(table, parameters_);
  } catch (const Error& error) {
    complaint = error.what();
  }
  if (const auto fault = first_complaint(group_, complaint, "cannot load it")) {
    fail("DistributedDataParallel::load_state_dict: {}", *fault);
  }
  std::vector<std::string> lines;
  for (const auto& members : layout) {
    for (const std::size_t member : members) {
      lines.push_back(
          fmt::format("'{}' in bucket {}", parameters_[member].name, &members - layout.data()));
    }
  }
  require_same_model(group_, lines, "");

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
  if (layout != layout_) adopt(std::move(layout));
}

}  // namespace lockstep::detail
