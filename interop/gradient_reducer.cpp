#include <algorithm>
#include <cmath>
#include <utility>

#include <lockstep/array/backend/compute.h>
#include <lockstep/array/core/access.h>
#include <lockstep/array/core/format.h>
#include <lockstep/interop/gradient_reducer.h>
#include <lockstep/reducer/ddp/synchronizer.h>

namespace lockstep {
namespace {

using detail::NamedArray;
using Named = GradientReducer::Named;

/// Nobody says which parameters are frozen. One that has had no gradient for this many steps is
/// taken to be, and so leaves its bucket.
constexpr int steps_until_frozen = 32;

std::optional<nn::BufferSync> sync_of(const Named& buffer, const GradientReducerOptions& options) {
  const auto chosen = options.buffer_sync.find(buffer.name);
  if (chosen != options.buffer_sync.end()) return chosen->second;
  return is_floating(buffer.values.dtype()) ? std::optional(nn::BufferSync::mean) : std::nullopt;
}

/// A collective: unless it throws on every rank, all now hold the values of rank 0.
void replicate(const std::vector<Named>& parameters, const std::vector<Named>& buffers,
               const Group& group, const GradientReducerOptions& options) {
  std::vector<std::string> lines;
  std::string problem;
  std::vector<Array> arrays;
  for (const auto& [kind, list] : {std::pair{"parameter", &parameters}, {"buffer", &buffers}}) {
    for (const auto& [name, values] : *list) {
      try {
        const std::string label = fmt::format("{} '{}'", kind, name);
        detail::require_writable(label, values);
        if (!arrays.empty() && values.device() != arrays[0].device()) {
          detail::fail("{} is on {}, but the first is on {}", label, values.device(),
                       arrays[0].device());
        }
        lines.push_back(fmt::format("{} ({} {})", label, values.dtype(), values.shape()));
        arrays.push_back(values);
      } catch (const Error& error) {
        problem = error.what();
      }
    }
  }
  for (const auto& [name, sync] : options.buffer_sync) {
    const auto buffer = std::ranges::find(buffers, name, &Named::name);
    if (buffer == buffers.end()) {
      problem = fmt::format("buffer_sync names '{}', which is not a buffer", name);
    } else if (sync == nn::BufferSync::mean && !is_floating(buffer->values.dtype())) {
      problem = fmt::format("buffer '{}' is {}, which has no mean", name, buffer->values.dtype());
    }
    lines.push_back(fmt::format("buffer_sync for '{}'{}", name,
                                detail::describe_sync(detail::buffer_op(sync))));
  }
  lines.push_back(fmt::format("bucket_bytes {} and checksum_interval {}", options.bucket_bytes,
                              options.checksum_interval));
  detail::require_same_model("GradientReducer", group, lines, problem);
  for (const Array& array : arrays) group.broadcast(array, 0);
}

Array scaled(const Array& gradient, double factor) {
  if (!gradient.defined() || factor == 1) return gradient;
  const Array wide = gradient.to(detail::sum_dtype(gradient));
  return detail::map("GradientReducer", detail::functor::Mul{}, wide,
                     detail::constant_beside(wide, factor));
}

/// The caller's writes are not counted in a version, so a change shows only in the bits.
class WatchedBuffer {
 public:
  explicit WatchedBuffer(Array values) : named_{"", std::move(values)} { remember(); }

  void mark_if_changed() const {
    if (detail::checksum_of({&named_, 1}) != checksum_) named_.values.mark_changed();
  }
  void remember_if_marked() {
    if (named_.values.version() != version_) remember();
  }

 private:
  void remember() {
    checksum_ = detail::checksum_of({&named_, 1});
    version_ = named_.values.version();
  }

  NamedArray named_;
  std::int64_t checksum_ = 0;
  std::uint64_t version_ = 0;
};

}  // namespace

struct GradientReducer::State {
  struct Entry {
    int expected = 0;
    int steps_unused = steps_until_frozen;
  };

  State(std::vector<NamedArray> named, const std::vector<detail::ReplicatedBuffer>& replicated,
        const Group& group, detail::ReducerOptions options)
      : parameters(std::move(named)),
        entries(parameters.size()),
        reducer(parameters, std::vector<bool>(parameters.size()), replicated, group,
                std::move(options)) {
    for (const auto& [values, sync] : replicated) {
      if (sync) buffers.emplace_back(values);
    }
  }

  void require_step(std::string_view op) const {
    if (!in_step) detail::fail("GradientReducer::{}: no step has begun", op);
  }

  void require_no_step(std::string_view op) const {
    if (in_step) detail::fail("GradientReducer::{}: a step has not been finished", op);
  }

  void mark_failed(const std::string& reason) { reducer.accumulator().mark_failed(reason); }

  void begin(std::string_view op, std::optional<double> count, bool is_to_send) {
    const bool is_valid = !count || (std::isfinite(*count) && *count >= 0);
    const bool was_in_step = std::exchange(in_step, true);
    if (!was_in_step) {
      has_samples = count != 0;
      sends = is_to_send;
      for (Entry& each : entries) each.expected = 0;
      reducer.begin(is_valid ? count : 0);
    }
    within_step(op, [&] {
      if (was_in_step) detail::fail("GradientReducer::{}: the last step has not been finished", op);
      if (!is_valid) {
        detail::fail("GradientReducer::{}: the count must be at least 0, not {}", op, *count);
      }
    });
  }

  void require_ending(std::string_view op, bool is_to_send) const {
    require_step(op);
    if (sends == is_to_send) return;
    detail::fail("GradientReducer::{}: the pass began with {}", op,
                 sends ? "begin(), so it ends with finish()"
                       : "begin_local(), so it ends with finish_local()");
  }

  /// The accumulator's sums, times this, are means over this rank's samples.
  double local_scale() {
    const detail::Weight weight = reducer.accumulator().weight();
    return weight.count > 0 ? weight.scale / weight.count : 1;
  }

  /// A caller that goes on after an error must not get a mean with something missing.
  template <class Action>
  void within_step(std::string_view op, const Action& action) {
    require_step(op);
    try {
      action();
    } catch (const std::exception& error) {
      mark_failed(error.what());
      throw;
    }
  }

  Entry& entry(std::string_view op, std::size_t parameter) {
    if (parameter >= entries.size()) {
      detail::fail("GradientReducer::{}: there is no parameter {} among {}", op, parameter,
                   entries.size());
    }
    return entries[parameter];
  }

  void require_fit(std::string_view op, std::size_t parameter, const Array& gradient) const {
    const auto& [name, values] = parameters[parameter];
    const auto describe = [](const Array& array) -> std::string {
      if (!array.defined()) return "undefined";
      return fmt::format("{} {} on {}", array.dtype(), array.shape(), array.device());
    };
    const bool has_dtype =
        gradient.dtype() == values.dtype() || gradient.dtype() == detail::sum_dtype(values);
    if (!gradient.defined() || !has_dtype || gradient.shape() != values.shape() ||
        gradient.device() != values.device()) {
      detail::fail("GradientReducer::{}: '{}' is {}, but its gradient is {}", op, name,
                   describe(values), describe(gradient));
    }
    if (!is_floating(values.dtype())) {
      detail::fail("GradientReducer::{}: '{}' is {}, which has no mean", op, name, values.dtype());
    }
  }

  std::vector<NamedArray> parameters;
  std::vector<Entry> entries;
  std::vector<WatchedBuffer> buffers;
  detail::Reducer reducer;
  bool in_step = false;
  bool has_samples = false;
  bool sends = false;
};

GradientReducer::GradientReducer(std::vector<Named> parameters, const Group& group,
                                 const GradientReducerOptions& options,
                                 std::vector<Named> buffers) {
  replicate(parameters, buffers, group, options);
  std::vector<NamedArray> named;
  named.reserve(parameters.size());
  for (auto& [name, values] : parameters) named.push_back({std::move(name), std::move(values)});
  std::vector<detail::ReplicatedBuffer> replicated;
  replicated.reserve(buffers.size());
  for (const Named& buffer : buffers)
    replicated.push_back({buffer.values, detail::buffer_op(sync_of(buffer, options))});
  state_ = std::make_unique<State>(
      std::move(named), replicated, group,
      detail::ReducerOptions{.bucket_bytes = options.bucket_bytes,
                             .checksum_interval = options.checksum_interval});
}

GradientReducer::~GradientReducer() {
  if (!state_->in_step || !state_->sends) return;
  // Buckets may be on their way, and the group's thread must let go of them before they are freed.
  state_->reducer.group().abort("its GradientReducer was destroyed in the middle of a step");
  try {
    state_->reducer.wait();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): it is that very abort.
  }
}

void GradientReducer::begin(std::optional<double> count) { state_->begin("begin", count, true); }

void GradientReducer::begin_local(std::optional<double> count) {
  state_->begin("begin_local", count, false);
}

void GradientReducer::expect(std::size_t parameter) {
  state_->within_step("expect", [&] {
    ++state_->entry("expect", parameter).expected;
    state_->reducer.announce(parameter, false);
  });
}

void GradientReducer::add(std::size_t parameter, const Array& gradient) {
  State& state = *state_;
  state.within_step("add", [&] {
    State::Entry& entry = state.entry("add", parameter);
    state.require_fit("add", parameter, gradient);
    if (!state.has_samples) return;
    entry.steps_unused = 0;
    if (entry.expected > 0) {
      --entry.expected;
    } else {
      state.reducer.announce(parameter, true);  // It learns to wait for these, as for nested ones.
    }
    state.reducer.receive(parameter, gradient);
    if (state.sends) state.reducer.send_ready_buckets();
  });
}

void GradientReducer::fail(const std::string& reason) {
  state_->require_step("fail");
  state_->mark_failed(reason);
}

std::vector<Array> GradientReducer::finish() {
  State& state = *state_;
  state.require_ending("finish", true);
  std::vector<bool> trainable;
  for (State::Entry& entry : state.entries) {
    trainable.push_back(entry.steps_unused < steps_until_frozen);
    entry.steps_unused = std::min(entry.steps_unused + 1, steps_until_frozen);
  }
  try {
    state.reducer.flush();
    for (const WatchedBuffer& buffer : state.buffers) buffer.mark_if_changed();
  } catch (const std::exception& error) {
    state.mark_failed(error.what());
  }
  state.reducer.close(trainable);
  state.in_step = false;
  std::vector<Array> means = state.reducer.wait();
  for (WatchedBuffer& buffer : state.buffers) buffer.remember_if_marked();
  for (std::size_t index = 0; index < means.size(); ++index) {
    Array& mean = means[index];
    if (mean.defined()) mean = mean.to(state.parameters[index].values.dtype());
  }
  return means;
}

void GradientReducer::finish_local() {
  state_->require_ending("finish_local", false);
  state_->in_step = false;
  state_->reducer.end_locally();
}

Array GradientReducer::local_gradient(std::size_t parameter) const {
  state_->require_no_step("local_gradient");
  state_->entry("local_gradient", parameter);
  return scaled(state_->reducer.accumulator().sum(parameter), state_->local_scale());
}

void GradientReducer::set_local_gradient(std::size_t parameter, const Array& gradient) {
  constexpr const char* op = "set_local_gradient";
  State& state = *state_;
  state.require_no_step(op);
  State::Entry& entry = state.entry(op, parameter);
  if (gradient.defined()) {
    state.require_fit(op, parameter, gradient);
    entry.steps_unused = 0;
  }
  state.reducer.accumulator().replace(parameter, scaled(gradient, 1 / state.local_scale()));
}

StepStats GradientReducer::last_step() const {
  state_->require_no_step("last_step");
  return state_->reducer.last_step();
}

}  // namespace lockstep
