#include <algorithm>
#include <cmath>
#include <exception>

#include <lockstep/array/backend/compute.h>
#include <lockstep/array/backend/draw.h>
#include <lockstep/array/core/access.h>
#include <lockstep/array/core/dispatch.h>
#include <lockstep/array/core/format.h>
#include <lockstep/array/core/geometry.h>
#include <lockstep/array/cpu/parallel.h>
#include <lockstep/autograd/engine/engine.h>
#include <lockstep/base/scoped.h>
#include <lockstep/reducer/deterministic/sharded_backward.h>

namespace lockstep::detail {
namespace {

constexpr const char* shards_op = "backward_in_shards";
constexpr int most_shards = 1 << 16;
/// The one value that leaves the bits of everything that it is added to.
constexpr double absent = -0.0;

/// Its stream is one that no rank has.
Generator generator_for(const ShardedStep& step, int shard) {
  const std::uint64_t number = static_cast<std::uint64_t>(step.step) * most_shards + shard;
  return Generator(step.seed, ~number);
}

void store_weighted(const Array& place, const Array& values, double count) {
  const Array wide = values.to(place.device()).to(place.dtype());
  map_into(shards_op, place, functor::Mul{}, wide, constant_beside(wide, count));
}

std::vector<bool> on_any_rank(const Group& group, const std::vector<bool>& own) {
  const Array flags = Array::from_vector(own, {std::ssize(own)});
  group.all_reduce(flags, ReduceOp::max);
  return flags.to_vector<bool>();
}

}  // namespace

ShardedBackward::ShardedBackward(Synchronizer& synchronizer, const ShardedStep& step)
    : synchronizer_(synchronizer),
      group_(synchronizer.reducer().group()),
      step_(step),
      own_(shards_of_rank(step.shards, group_.rank(), group_.size())) {
  if (is_in_backward() || synchronizer.is_held()) {
    fail("{}: it is a whole step, so it cannot run inside backward or no_sync()", shards_op);
  }
  require_same_lines(shards_op, "settings", group_,
                     {fmt::format("{} shards", step.shards), fmt::format("seed {}", step.seed),
                      fmt::format("step {}", step.step)});
  if (step.shards < group_.size() || step.shards > most_shards) {
    fail("{}: {} shards cannot go to {} ranks; there must be from {} to {}", shards_op, step.shards,
         group_.size(), group_.size(), most_shards);
  }
  // A counter takes its highest value, and so advances once a step.
  for (const auto& [values, sync] : synchronizer.buffers()) {
    buffers_.push_back(
        {values, sync.value_or(nn::BufferSync::max), values.clone(), values.version()});
  }
}

Array ShardedBackward::Place::in(const std::map<Dtype, Array>& vectors) const {
  return vectors.at(dtype).slice(0, start, start + shape.numel()).reshape(shape);
}

ShardedBackward::Place ShardedBackward::reserve(const Shape& shape, Dtype dtype) {
  std::int64_t& length = lengths_[dtype];
  return {dtype, std::exchange(length, length + shape.numel()), shape};
}

void ShardedBackward::plan() {
  const std::vector<bool> trainable = on_any_rank(group_, synchronizer_.trainable());
  for (const ParameterSink& sink : synchronizer_.sinks()) {
    const Tensor& parameter = sink.parameter();
    device_ = parameter.device();
    const bool has_place = trainable[gradients_.size()];
    gradients_.emplace_back();
    if (has_place) gradients_.back() = reserve(parameter.shape(), compute_dtype(parameter.dtype()));
  }
  for (Buffer& buffer : buffers_) {
    if (buffer.sync == nn::BufferSync::mean)
      buffer.place = reserve(buffer.values.shape(), Dtype::float64);
  }
  for (const auto& [dtype, length] : lengths_) trees_.try_emplace(dtype, own_.begin);
  touched_.resize(gradients_.size() + buffers_.size());
}

void ShardedBackward::run_shard(int shard, const ShardForward& forward) {
  const DefaultGenerator keyed(generator_for(step_, shard));
  const auto [loss, count] = forward(shard);
  if (!std::isfinite(count) || count < 0) {
    fail("{}: the count of shard {} must be at least 0, not {}", shards_op, shard, count);
  }
  if (count > 0 && loss.requires_grad()) loss.backward();
  tallies_.insert(tallies_.end(), {count, count > 0 ? count * loss.item<double>() : absent});

  std::map<Dtype, Array> vectors;
  for (const auto& [dtype, length] : lengths_) {
    const std::int64_t padded = divide_up(length, group_.size()) * group_.size();
    vectors[dtype] = Array::empty({padded}, dtype, device_);
    vectors[dtype].slice(0, length, padded).fill_(absent);
  }
  for (std::size_t index = 0; index < gradients_.size(); ++index) {
    const Array gradient = synchronizer_.sinks()[index].take_local_sum();
    if (gradient.defined() && !gradients_[index])
      fail("{}: a parameter was thawed inside a step", shards_op);
    if (gradient.defined()) {
      store_weighted(gradients_[index]->in(vectors), gradient, count);
      touched_[index] = true;
    } else if (gradients_[index]) {
      gradients_[index]->in(vectors).fill_(absent);
    }
  }
  collect_buffers(shard, vectors, count);
  for (auto& [dtype, vector] : vectors) trees_.at(dtype).push(std::move(vector));
}

void ShardedBackward::collect_buffers(int shard, const std::map<Dtype, Array>& vectors,
                                      double count) {
  for (std::size_t index = 0; index < buffers_.size(); ++index) {
    const Buffer& buffer = buffers_[index];
    if (count > 0 && buffer.values.version() != buffer.version)
      touched_[gradients_.size() + index] = true;
  }
  for (Buffer& buffer : buffers_) {
    if (buffer.place && count > 0) {
      store_weighted(buffer.place->in(vectors), buffer.values, count);
    } else if (buffer.place) {
      buffer.place->in(vectors).fill_(absent);
    } else if (buffer.sync == nn::BufferSync::rank_zero) {
      if (shard == 0) buffer.result = buffer.values.clone();
    } else if (count > 0) {
      const Array& so_far = buffer.result.defined() ? buffer.result : buffer.values;
      const bool is_min = buffer.sync == nn::BufferSync::min;
      buffer.result = map(shards_op, is_min ? Functor(functor::Minimum{}) : functor::Maximum{},
                          so_far, buffer.values);
    }
  }
  restore_buffers();
}

/// Every shard starts from the buffers of the step.
void ShardedBackward::restore_buffers() {
  for (const Buffer& buffer : buffers_) {
    if (buffer.values.version() != buffer.version) buffer.values.copy_(buffer.at_start);
  }
  for (Buffer& buffer : buffers_) buffer.version = buffer.values.version();
}

void ShardedBackward::settle_buffer(const Buffer& buffer, const std::map<Dtype, Array>& means) {
  if (buffer.place) return buffer.values.copy_(buffer.place->in(means));
  // Rank 0 has the first shard. A rank whose shards were all empty has no say.
  const ReduceOp op = op_for(buffer.sync);
  const Array& values = buffer.values;
  const Array result = Array::empty(values.shape(), packed_dtype(values), values.device());
  result.copy_(buffer.result.defined() ? buffer.result : identity_of(op, result.dtype()));
  group_.all_reduce(result, op);
  values.copy_(result);
}

void ShardedBackward::settle(const std::map<Dtype, Array>& means) {
  for (std::size_t index = 0; index < gradients_.size(); ++index) {
    if (!touched_[index]) continue;
    ParameterSink& sink = synchronizer_.sinks()[index];
    const Array mean = gradients_[index]->in(means).to(sink.parameter().dtype());
    // A view that counts its own writes, so that they do not show as changes to other gradients.
    sink.settle(Array::wrap(mean.data(), mean.shape(), mean.dtype(), ArrayAccess::storage(mean),
                            mean.device()));
  }
  for (std::size_t index = 0; index < buffers_.size(); ++index) {
    if (touched_[gradients_.size() + index]) settle_buffer(buffers_[index], means);
  }
}

double ShardedBackward::run(const ShardForward& forward) {
  synchronizer_.reducer().compare_as_synchronisation(shards_op);
  synchronizer_.commit_buffers();
  synchronizer_.open_step(std::ranges::any_of(synchronizer_.sinks(), [](const ParameterSink& sink) {
    return sink.parameter().grad().defined();
  }));
  plan();
  std::exception_ptr failure;
  std::string complaint;
  try {
    for (const ParameterSink& sink : synchronizer_.sinks()) sink.require_no_local_sum();
    const cpu::FixedSums on_any_number_of_threads;
    synchronizer_.hold(1);
    const OnExit release([&] { synchronizer_.hold(-1); });
    for (int shard = own_.begin; shard < own_.end; ++shard) run_shard(shard, forward);
    synchronize(device_);
  } catch (...) {
    failure = std::current_exception();
    complaint = "'" + message_of(failure) + "'";
    for (ParameterSink& sink : synchronizer_.sinks()) sink.take_local_sum();
    restore_buffers();
    try {
      synchronize(device_);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it must not fail the next step too.
    }
  }
  const auto fault = first_complaint(group_, complaint, "failed");
  if (failure) std::rethrow_exception(failure);
  if (fault) fail<GroupError>("{}: {}", shards_op, *fault);

  touched_ = on_any_rank(group_, touched_);
  const Array tallies =
      group_.all_gather(Array::from_vector(tallies_, {std::ssize(tallies_) / 2, 2}));
  TreeSum tally_tree(0);
  for (int shard = 0; shard < step_.shards; ++shard) tally_tree.push(tallies.select(0, shard));
  const std::vector<double> totals = tally_tree.total().to_vector<double>();
  const double count = totals[0];
  if (count > 0) {
    std::map<Dtype, Array> means;
    for (auto& [dtype, tree] : trees_) means[dtype] = tree.finish(group_, step_.shards, count);
    settle(means);
  }
  synchronizer_.commit_buffers();
  return totals[1] / count;
}

}  // namespace lockstep::detail
