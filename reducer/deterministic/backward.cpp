// Deterministic data parallelism: a step whose bits are the same on any number of ranks.
//
// Floating-point addition is not associative, and a rank's batch size changes the order of the sums
// inside a kernel. So the global batch is cut into a fixed number of micro-batches, which the
// public interface calls shards, and each has its own forward and backward. The gradient is defined
// as their pairwise sum, ((0 + 1) + (2 + 3)) + ((4 + 5) + (6 + 7)). A rank adds the subtrees that
// it holds whole. A reduce-scatter, made of an all-to-all and the tree's remaining additions, and
// then an all-gather finish the sum.
#include <algorithm>
#include <bit>
#include <cmath>
#include <exception>
#include <map>
#include <optional>
#include <vector>

#include <lockstep/array/backend/compute.h>
#include <lockstep/array/backend/draw.h>
#include <lockstep/array/core/access.h>
#include <lockstep/array/core/dispatch.h>
#include <lockstep/array/core/format.h>
#include <lockstep/array/core/geometry.h>
#include <lockstep/array/cpu/parallel.h>
#include <lockstep/autograd/engine/engine.h>
#include <lockstep/base/scoped.h>
#include <lockstep/reducer/ddp/synchronizer.h>
#include <lockstep/reducer/deterministic/backward.h>

namespace lockstep::detail {
namespace {

constexpr const char* shards_op = "backward_in_shards";
constexpr int most_shards = 1 << 16;
/// The identity of addition, bit for bit. Adding +0 would turn -0 into +0.
constexpr double absent = -0.0;

/// Random numbers depend on the step and the shard alone. Ranks number their own streams of random
/// numbers from 0, so these count down from the highest.
Generator generator_for(const ShardedStep& step, int shard) {
  const std::uint64_t number = static_cast<std::uint64_t>(step.step) * most_shards + shard;
  return Generator(step.seed, ~number);
}

void store_weighted(const Array& place, const Array& values, double count) {
  const Array wide = values.to(place.device()).to(place.dtype());
  map_into(shards_op, place, functor::Mul{}, wide, constant_beside(wide, count));
}

/// The sizes of the largest subtrees that make up a range, in order.
std::vector<int> subtrees_of(ShardRange range) {
  std::vector<int> sizes;
  for (int first = range.begin; first < range.end; first += sizes.back()) {
    const auto fits = static_cast<int>(std::bit_floor(static_cast<unsigned>(range.end - first)));
    sizes.push_back(first == 0 ? fits : std::min(fits, first & -first));
  }
  return sizes;
}

/// Adds only siblings of the tree, so the bits of the sum do not depend on which rank has which
/// shard.
class TreeSum {
 public:
  explicit TreeSum(int first_shard) : next_(first_shard) {}

  /// The sum of the next `shards` shards, a subtree. Its memory may be overwritten.
  void push(Array sum, int shards = 1);

  /// A collective, after each rank has pushed its range of `shards`: the whole sum, divided by
  /// `divisor`. Ranks only exchange bytes. The vectors' length must divide by the number of ranks.
  Array finish(const Group&, int shards, double divisor);
  /// The whole sum, where one process has pushed every shard.
  Array total();

 private:
  struct Subtree {
    Array sum;
    int shards;
  };
  void merge_last_two();

  int next_;
  std::vector<Subtree> open_;
};

void TreeSum::merge_last_two() {
  const Subtree right = std::move(open_.back());
  open_.pop_back();
  Subtree& left = open_.back();
  map_into("shards", left.sum, functor::Add{}, left.sum, right.sum);
  left.shards += right.shards;
}

void TreeSum::push(Array sum, int shards) {
  open_.push_back({std::move(sum), shards});
  next_ += shards;
  while (open_.size() > 1 && open_.end()[-2].shards == open_.back().shards &&
         next_ % (2 * open_.back().shards) == 0) {
    merge_last_two();
  }
}

Array TreeSum::total() {
  while (open_.size() > 1) merge_last_two();  // Those whose siblings lie past the last shard.
  return open_[0].sum;
}

Array TreeSum::finish(const Group& group, int shards, double divisor) {
  const auto divided = [&](Array sum) {
    map_into("shards", sum, functor::Div{}, sum, constant_beside(sum, divisor));
    return sum;
  };
  if (group.size() == 1) return divided(total());

  // Each rank gets one slice of every subtree, finishes the tree for it, and shares the result.
  Array outgoing = open_[0].sum;
  const std::int64_t slice = outgoing.numel() / group.size();
  if (open_.size() > 1) {
    outgoing =
        Array::empty({group.size(), std::ssize(open_), slice}, outgoing.dtype(), outgoing.device());
    for (std::int64_t index = 0; index < std::ssize(open_); ++index) {
      outgoing.select(1, index).copy_(open_[index].sum.reshape({group.size(), slice}));
    }
  }
  const Array incoming = group.all_to_all(outgoing.reshape({outgoing.numel()}));
  outgoing = {};
  open_.clear();

  TreeSum own_slice(0);
  std::int64_t start = 0;
  for (int rank = 0; rank < group.size(); ++rank) {
    for (const int size : subtrees_of(shards_of_rank(shards, rank, group.size()))) {
      own_slice.push(incoming.slice(0, start, start + slice), size);
      start += slice;
    }
  }
  return group.all_gather(divided(own_slice.total()));
}

/// One call of backward_in_shards(). Each shard's gradients, buffers and loss, times its count, are
/// laid end to end in one vector for each precision, and those vectors go through a TreeSum.
class DeterministicStep {
 public:
  DeterministicStep(Synchronizer&, const ShardedStep&);

  /// A collective. Returns the mean loss.
  double run(const ShardForward&);

 private:
  /// Where one tensor lies in the vectors.
  struct Place {
    Array in(const std::map<Dtype, Array>& vectors) const;

    Dtype dtype;
    std::int64_t start;
    Shape shape;
  };
  struct Buffer {
    Array values;
    BufferOp sync;
    Array at_start;
    std::uint64_t version;
    std::optional<Place> place;  ///< It is set only for a mean.
    Array result;                ///< Otherwise, what this rank's shards have made of it.
  };

  Place reserve(const Shape&, Dtype);
  void plan();
  void run_shard(int shard, const ShardForward&);
  void collect_buffers(int shard, const std::map<Dtype, Array>& vectors, double count);
  void restore_buffers();
  void settle_buffer(const Buffer&, const std::map<Dtype, Array>& means);
  void settle(const std::map<Dtype, Array>& means);

  Synchronizer& synchronizer_;
  const Group& group_;
  ShardedStep step_;
  ShardRange own_;
  Device device_;

  std::map<Dtype, std::int64_t> lengths_;
  std::vector<std::optional<Place>> gradients_;  ///< None for what is frozen on every rank.
  std::vector<Buffer> buffers_;
  std::map<Dtype, TreeSum> trees_;
  std::vector<double> counts_and_losses_;  ///< For each shard: its count, and count times loss.
  /// The parameters that have a gradient, and then the buffers that changed.
  std::vector<bool> touched_;
};

DeterministicStep::DeterministicStep(Synchronizer& synchronizer, const ShardedStep& step)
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
    buffers_.push_back({values, sync.value_or(BufferOp::max), values.clone(), values.version()});
  }
}

Array DeterministicStep::Place::in(const std::map<Dtype, Array>& vectors) const {
  return vectors.at(dtype).slice(0, start, start + shape.numel()).reshape(shape);
}

DeterministicStep::Place DeterministicStep::reserve(const Shape& shape, Dtype dtype) {
  std::int64_t& length = lengths_[dtype];
  return {dtype, std::exchange(length, length + shape.numel()), shape};
}

void DeterministicStep::plan() {
  const std::vector<bool> trainable = on_any_rank(group_, synchronizer_.trainable());
  for (const ParameterSink& sink : synchronizer_.sinks()) {
    const Tensor& parameter = sink.parameter();
    device_ = parameter.device();
    const bool has_place = trainable[gradients_.size()];
    gradients_.emplace_back();
    if (has_place) gradients_.back() = reserve(parameter.shape(), compute_dtype(parameter.dtype()));
  }
  for (Buffer& buffer : buffers_) {
    if (buffer.sync == BufferOp::mean)
      buffer.place = reserve(buffer.values.shape(), Dtype::float64);
  }
  for (const auto& [dtype, length] : lengths_) trees_.try_emplace(dtype, own_.begin);
  touched_.resize(gradients_.size() + buffers_.size());
}

void DeterministicStep::run_shard(int shard, const ShardForward& forward) {
  const DefaultGenerator keyed(generator_for(step_, shard));
  const auto [loss, count] = forward(shard);
  if (!std::isfinite(count) || count < 0) {
    fail("{}: the count of shard {} must be at least 0, not {}", shards_op, shard, count);
  }
  if (count > 0 && loss.requires_grad()) loss.backward();
  counts_and_losses_.insert(counts_and_losses_.end(),
                            {count, count > 0 ? count * loss.item<double>() : absent});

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

void DeterministicStep::collect_buffers(int shard, const std::map<Dtype, Array>& vectors,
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
    } else if (buffer.sync == BufferOp::rank_zero) {
      if (shard == 0) buffer.result = buffer.values.clone();
    } else if (count > 0) {
      const Array& so_far = buffer.result.defined() ? buffer.result : buffer.values;
      const bool is_min = buffer.sync == BufferOp::min;
      buffer.result = map(shards_op, is_min ? Functor(functor::Minimum{}) : functor::Maximum{},
                          so_far, buffer.values);
    }
  }
  restore_buffers();
}

/// Every shard starts from the buffers of the step.
void DeterministicStep::restore_buffers() {
  for (const Buffer& buffer : buffers_) {
    if (buffer.values.version() != buffer.version) buffer.values.copy_(buffer.at_start);
  }
  for (Buffer& buffer : buffers_) buffer.version = buffer.values.version();
}

void DeterministicStep::settle_buffer(const Buffer& buffer, const std::map<Dtype, Array>& means) {
  if (buffer.place) return buffer.values.copy_(buffer.place->in(means));
  // Rank 0 has the first shard. A rank whose shards were all empty has no say.
  const ReduceOp op = op_for(buffer.sync);
  const Array& values = buffer.values;
  const Array result = Array::empty(values.shape(), packed_dtype(values), values.device());
  result.copy_(buffer.result.defined() ? buffer.result : identity_of(op, result.dtype()));
  group_.all_reduce(result, op);
  values.copy_(result);
}

void DeterministicStep::settle(const std::map<Dtype, Array>& means) {
  for (std::size_t index = 0; index < gradients_.size(); ++index) {
    if (!touched_[index]) continue;
    ParameterSink& sink = synchronizer_.sinks()[index];
    const Array mean = gradients_[index]->in(means).to(sink.parameter().dtype());
    // The view has its own version counter, so a write to one gradient leaves the others valid.
    sink.settle(Array::wrap(mean.data(), mean.shape(), mean.dtype(), ArrayAccess::storage(mean),
                            mean.device()));
  }
  for (std::size_t index = 0; index < buffers_.size(); ++index) {
    if (touched_[gradients_.size() + index]) settle_buffer(buffers_[index], means);
  }
}

double DeterministicStep::run(const ShardForward& forward) {
  synchronizer_.reducer().replica_check().before_other_synchronisation(shards_op);
  synchronizer_.rollback().commit();
  synchronizer_.rollback().begin_pass(std::ranges::any_of(
      synchronizer_.sinks(),
      [](const ParameterSink& sink) { return sink.parameter().grad().defined(); }));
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
  const Array of_all_shards = group_.all_gather(
      Array::from_vector(counts_and_losses_, {std::ssize(counts_and_losses_) / 2, 2}));
  TreeSum totals_tree(0);
  for (int shard = 0; shard < step_.shards; ++shard)
    totals_tree.push(of_all_shards.select(0, shard));
  const std::vector<double> totals = totals_tree.total().to_vector<double>();
  const double count = totals[0];
  if (count > 0) {
    std::map<Dtype, Array> means;
    for (auto& [dtype, tree] : trees_) means[dtype] = tree.finish(group_, step_.shards, count);
    settle(means);
  }
  synchronizer_.rollback().commit();
  return totals[1] / count;
}

}  // namespace

ShardRange shards_of_rank(int shards, int rank, int ranks) {
  const auto border = [&](std::int64_t before) {
    return static_cast<int>(shards * before / ranks);
  };
  return {border(rank), border(rank + 1)};
}

double deterministic_backward(Synchronizer& synchronizer, const ShardedStep& step,
                              const ShardForward& forward) {
  if (synchronizer.reducer().options().exchange.wire != Wire::float32) {
    fail("{}: the same bits on any number of ranks need Wire::float32", shards_op);
  }
  if (synchronizer.sharding() != ParameterSharding::none) {
    fail("{}: the same bits on any number of ranks need ParameterSharding::none", shards_op);
  }
  return DeterministicStep(synchronizer, step).run(forward);
}

}  // namespace lockstep::detail
