#include <algorithm>
#include <optional>
#include <ranges>
#include <utility>

#include <lockstep/array/core/access.h>
#include <lockstep/array/core/dispatch.h>
#include <lockstep/array/core/format.h>
#include <lockstep/array/memory.h>
#include <lockstep/autograd/engine/tensor_impl.h>
#include <lockstep/base/hash.h>
#include <lockstep/comm/core/segments.h>
#include <lockstep/reducer/core/agreement.h>
#include <lockstep/reducer/sharded/atomic_step.h>

namespace lockstep::detail {
namespace {

thread_local SharedStateView* current_view = nullptr;

/// The elements that are copied and then updated while they are still in the L2 cache.
constexpr std::int64_t copied_elements = 1 << 15;

struct ArrayForm {
  std::size_t padded_bytes() const { return divide_up(shape.numel() * size_of(dtype), 64) * 64; }

  Shape shape;
  Dtype dtype;
};

/// A collective: arrays that all the ranks see, or none if they cannot share that much.
std::vector<Array> allocate_common_arrays(const Group& group, const std::vector<ArrayForm>& forms) {
  std::size_t bytes = 0;
  for (const ArrayForm& form : forms) bytes += form.padded_bytes();
  const Array memory = allocate_common(group, bytes);
  if (!memory.defined()) return {};
  std::vector<Array> arrays;
  auto* next = memory.data<std::byte>();
  for (const ArrayForm& form : forms) {
    // Each has a version counter of its own.
    arrays.push_back(Array::wrap(next, form.shape, form.dtype, ArrayAccess::storage(memory)));
    next += form.padded_bytes();
  }
  return arrays;
}

/// One array of an update, on its way from where it is to where its next value goes.
struct Moved {
  const std::string* name;  ///< In the state.
  Array from;
  Array to;
};

/// Copies elements `begin` to `end` of the weights and the state, and updates the copies. Returns
/// the state that the update has left.
SliceUpdate::State update_copies(const SliceUpdate& update, const Moved& weights, const Array& grad,
                                 const std::vector<Moved>& entries, SliceUpdate::State state,
                                 std::int64_t begin, std::int64_t end) {
  const auto copied = [=](const Moved& moved) {
    const Array part = moved.to.slice(0, begin, end);
    part.copy_(moved.from.slice(0, begin, end));
    return Tensor(part);
  };
  for (const Moved& entry : entries) state[*entry.name] = copied(entry);
  update.apply(copied(weights), Tensor(grad.slice(0, begin, end)), state);
  return state;
}

}  // namespace

SharedStateView::SharedStateView(bool are_alike, bool may_be_saved)
    : ranks_are_alike(are_alike), is_needed(may_be_saved) {
  current_view = this;
}
SharedStateView::~SharedStateView() { current_view = nullptr; }
SharedStateView* SharedStateView::current() { return current_view; }

std::unique_ptr<AtomicStep> AtomicStep::make(const Group& group, const Tensors& parameters,
                                             StateSizes sizes) {
  // The thread of a "cpu:N" device might still be writing when its rank reached the barrier.
  bool suits =
      std::ranges::all_of(parameters, [](const Tensor& each) { return each.device() == Device(); });
  group.all_reduce(Array::wrap(&suits, {}, Dtype::boolean), ReduceOp::min);
  if (!suits) return nullptr;
  std::optional<UndoLog> undo_log = UndoLog::make(group);
  if (!undo_log) return nullptr;
  return std::make_unique<AtomicStep>(group, parameters, std::move(*undo_log), std::move(sizes));
}

bool AtomicStep::allocate_spare_buffers(std::span<const Pending> all) {
  std::map<std::size_t, Array*> staging;  // In the same order on all ranks.
  for (const Pending& pending : all) staging[pending.parameter] = &staging_[pending.parameter];
  std::vector<Array*> missing;
  std::vector<ArrayForm> forms;
  const auto require = [&](Array& array, const Shape& shape, Dtype dtype) {
    if (array.defined() && array.dtype() == dtype) return;
    missing.push_back(&array);
    forms.push_back({shape, dtype});
  };
  for (const auto& [number, array] : staging) {
    require(*array, parameters_[number].shape(), parameters_[number].dtype());
  }
  for (auto& [key, buffer] : buffers_) {
    require(buffer.wholes[1], buffer.wholes[0].shape(), buffer.wholes[0].dtype());
  }
  if (missing.empty()) return true;
  const std::vector<Array> arrays = allocate_common_arrays(group_, forms);
  for (std::size_t index = 0; index < arrays.size(); ++index) *missing[index] = arrays[index];
  return !arrays.empty();
}

Array AtomicStep::own_slice(const Array& whole) const {
  return slice_of_rank(whole.reshape({whole.numel()}), group_.size(), group_.rank());
}

bool AtomicStep::DoubleBuffer::holds(const Array& slice) const {
  return source.defined() && source.data() == slice.data() && slice.version() == source_version;
}

bool AtomicStep::allocate_buffers(std::span<const Slice> slices) {
  std::vector<Key> keys;
  std::vector<ArrayForm> forms;
  for (const auto& [parameter, name, values] : slices) {
    const auto found = buffers_.find({parameter, name});
    if (found != buffers_.end() && found->second.wholes[0].dtype() == values.get().dtype())
      continue;
    keys.emplace_back(parameter, name);
    forms.push_back({parameters_[parameter].shape(), values.get().dtype()});
  }
  if (keys.empty()) return true;
  const std::vector<Array> arrays = allocate_common_arrays(group_, forms);
  for (std::size_t index = 0; index < arrays.size(); ++index) {
    buffers_[keys[index]] = {.wholes = {arrays[index]}};
  }
  return !arrays.empty();
}

bool AtomicStep::show_wholes(std::span<const Slice> slices) {
  is_out_of_room_ = is_out_of_room_ || !allocate_buffers(slices);
  if (is_out_of_room_) return false;
  bool has_copied = false;
  for (const auto& [parameter, name, values] : slices) {
    DoubleBuffer& buffer = buffers_.at({parameter, name});
    if (!buffer.holds(values)) {
      own_slice(buffer.wholes[0]).copy_(values);
      buffer.source = values;
      buffer.source_version = buffer.source.version();
      has_copied = true;
    }
    values.get() = buffer.wholes[0];
  }
  if (has_copied) group_.barrier();
  return true;
}

bool AtomicStep::can_roll_forward(const Pending& pending) const {
  const SliceUpdate::State& state = pending.how.state;
  // Only an update shows what state a parameter needs.
  const auto known = state_sizes_.find(pending.parameter);
  if (known == state_sizes_.end() || known->second != state.size()) return false;
  const Dtype dtype = parameters_[pending.parameter].dtype();
  return pending.how.allows_chunks && state.size() <= UndoLog::most_entries &&
         std::ranges::all_of(state, [&](const auto& entry) {
           const auto found = buffers_.find({pending.parameter, entry.first});
           return found != buffers_.end() && entry.second.defined() &&
                  entry.second.dtype() == compute_dtype(dtype) &&
                  found->second.holds(array_of(entry.second));
         });
}

void AtomicStep::step_in_place(std::span<const Pending> all) {
  const auto flat = [](const Array& array) { return array.reshape({array.numel()}); };
  std::vector<SharedUpdate> updates;
  for (const auto& [parameter, grad, how] : all) {
    updates.push_back({&how, flat(array_of(parameters_[parameter])), flat(array_of(grad))});
    for (const auto& [name, tensor] : how.state)
      updates.back().state[name] = flat(buffers_.at({parameter, name}).wholes[0]);
  }
  undo_log_.step(updates);
  bool frees_memory = false;
  for (std::size_t index = 0; index < all.size(); ++index) {
    const std::size_t parameter = all[index].parameter;
    for (const auto& [name, whole] : updates[index].state) {
      DoubleBuffer& buffer = buffers_.at({parameter, name});
      frees_memory = frees_memory || !buffer.source.shares_memory_with(whole);
      buffer.wholes[0] = whole.reshape(parameters_[parameter].shape());
      buffer.source = own_slice(whole);
      buffer.source_version = whole.version();
      all[index].how.state[name] = Tensor(buffer.source);
    }
  }
  if (frees_memory) empty_cache();  // The state has moved to shared memory for good.
}

void AtomicStep::step_into_second_buffers(const Pending& pending) {
  const std::size_t parameter = pending.parameter;
  const SliceUpdate& update = pending.how;
  const Moved weights{nullptr, own_slice(array_of(parameters_[parameter])),
                      own_slice(staging_[parameter])};
  std::vector<Moved> entries;
  SliceUpdate::State others;
  // Only an update shows what state a parameter needs, so the first takes the whole slice.
  bool is_chunked = update.allows_chunks && !update.state.empty();
  for (const auto& [name, tensor] : update.state) {
    const auto found = buffers_.find({parameter, name});
    const bool has_buffer = found != buffers_.end() && tensor.defined() &&
                            tensor.shape() == weights.from.shape() &&
                            tensor.dtype() == found->second.wholes[0].dtype();
    is_chunked =
        is_chunked && has_buffer && array_of(tensor).shares_memory_with(found->second.wholes[0]);
    if (has_buffer) {
      entries.push_back({&name, array_of(tensor), own_slice(found->second.wholes[1])});
    } else {
      others[name] = tensor.defined() ? tensor.clone() : tensor;
    }
  }

  const std::int64_t count = weights.from.numel();
  const std::int64_t length = is_chunked ? copied_elements : count;
  const Array own_grad = own_slice(array_of(pending.grad));
  for (std::int64_t begin = 0; begin < count; begin += length) {
    others =
        update_copies(update, weights, own_grad, entries, std::move(others), begin, begin + length);
  }
  for (const Moved& entry : entries) {
    const auto result = others.find(*entry.name);
    const bool is_in_place = result != others.end() && result->second.defined() &&
                             array_of(result->second).shares_memory_with(entry.to);
    if (!is_in_place) continue;  // The update has replaced it, and show_wholes() will copy that.
    DoubleBuffer& buffer = buffers_.at({parameter, *entry.name});
    std::swap(buffer.wholes[0], buffer.wholes[1]);
    buffer.source = entry.to;
    buffer.source_version = entry.to.version();
    result->second = Tensor(entry.to);
  }
  update.state = std::move(others);
  state_sizes_[parameter] = update.state.size();
}

/// If a rank dies in this step, the job goes back to its last save.
void AtomicStep::step_unprotected(std::span<const Pending> all, std::uint64_t contents) {
  for (const auto& [key, buffer] : buffers_) buffer.wholes[0].mark_changed();
  group_.barrier();
  std::map<std::size_t, Array> weights;
  for (const auto& [parameter, grad, how] : all) {
    const Array& whole = array_of(parameters_[parameter]);
    how.apply(Tensor(own_slice(whole)), Tensor(own_slice(array_of(grad))), how.state);
    weights[parameter] = whole.reshape({whole.numel()});
  }
  const auto flats = weights | std::views::values;
  gather_in_place(group_, std::vector(flats.begin(), flats.end()), Call::Kind::sharded_step,
                  contents);
}

void AtomicStep::commit(std::uint64_t contents) {
  const std::vector<Pending> all = std::exchange(pending_, {});
  const std::vector<std::function<void()>> deferred = std::exchange(deferred_, {});
  const bool is_in_place =
      may_roll_forward_ &&
      std::ranges::all_of(all, [this](const Pending& each) { return can_roll_forward(each); });
  if (!all.empty()) {
    // This barrier is an all-gather of nothing of use, whose handshake compares the digests. A
    // slower rank may be reading the last step's staging buffers until then.
    gather_in_place(group_, std::array{Array::zeros({1}, Dtype::uint8)}, Call::Kind::sharded_step,
                    digest_with(contents, is_in_place ? 1 : 0));
    if (is_in_place) {
      step_in_place(all);
    } else if (is_out_of_room_ || !allocate_spare_buffers(all)) {
      is_out_of_room_ = true;
      step_unprotected(all, contents);
    } else {
      for (const Pending& pending : all) step_into_second_buffers(pending);
      group_.barrier();
      for (const Pending& pending : all)
        array_of(parameters_[pending.parameter]).copy_(staging_[pending.parameter]);
    }
  }
  for (const auto& update : deferred) update();
}

}  // namespace lockstep::detail
