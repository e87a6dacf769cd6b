// Every choice here follows from the ledger, which is the same on all ranks, so all ranks make the
// same collectives. In steady state the first is the only one.
#include <algorithm>
#include <utility>

#include <lockstep/array/backend/backend.h>
#include <lockstep/array/backend/compute.h>
#include <lockstep/base/fail.h>
#include <lockstep/base/timeline.h>
#include <lockstep/comm/watchdog/rank_state.h>
#include <lockstep/reducer/core/agreement.h>
#include <lockstep/reducer/core/step_job.h>

namespace lockstep::detail {
namespace {

void append(std::vector<Segment>& segments, const std::vector<Segment>& more) {
  segments.insert(segments.end(), more.begin(), more.end());
}

std::string describe_steps(const Group& group, std::int64_t own) {
  const std::vector<std::int64_t> steps = all_gather_numbers(group, {own});
  const auto ahead = std::ranges::max_element(steps);
  const auto behind = std::ranges::min_element(steps);
  return fmt::format(
      "the ranks are out of step: since the last synchronisation, rank {} has taken {} optimizer "
      "steps and rank {} has taken {}. A rank whose loss may reach no parameter must call "
      "DistributedDataParallel::backward",
      ahead - steps.begin(), *ahead, behind - steps.begin(), *behind);
}

/// If the ledger shows that the step went wrong, asks the ranks for the details.
std::optional<std::string> find_fault(const StepJob& job, const Group& group) {
  using enum Ledger::Figure;
  const Ledger& ledger = job.ledger;
  if (ledger.on_any_rank(failed)) {
    const std::string complaint =
        job.failure ? fmt::format("'{}' ({})", *job.failure, watchdog::whereabouts()) : "";
    return first_complaint(group, complaint, "failed");
  }
  if (ledger.differs_between_ranks(steps)) return describe_steps(group, job.optimizer_steps);
  if (ledger.differs_between_ranks(checksum)) {
    return find_divergence(group, job.parameters)
        .value_or("the replicas differ: a parameter was being changed during backward");
  }
  if (ledger.on_any_rank(plain) && ledger.on_any_rank(weighed)) {
    return "some passes since the last synchronisation came with a count and some with none, so "
           "they cannot be weighed against each other. Use DistributedDataParallel::backward for "
           "all";
  }
  return std::nullopt;
}

/// This rank's late sums, and zeros for those that only other ranks have.
LateSums late_on_any_rank(const StepJob& job) {
  LateSums sums = job.late_sums;
  for (std::size_t index = 0; index < job.parameters.size(); ++index) {
    if (!job.ledger.get(Ledger::Flag::late, index) || sums.contains(index)) continue;
    const Array& like = job.parameters[index].values;
    sums[index] = Array::zeros(like.shape(), sum_dtype(like), like.device());
  }
  return sums;
}

std::vector<Array> collect_means(const StepJob& job, const Buckets& buckets, const LateSums& late) {
  std::vector<Array> means(job.parameters.size());
  for (const auto& [index, mean] : late) {
    const Array* slot = buckets.slot(index);
    if (slot != nullptr) map_into("Reducer", *slot, functor::Add{}, *slot, mean);
  }
  for (std::size_t index = 0; index < means.size(); ++index) {
    if (!job.ledger.get(Ledger::Flag::used, index)) continue;
    // A gradient that has no slot is always late.
    means[index] = buckets.slot(index) != nullptr ? *buckets.slot(index) : late.at(index);
  }
  return means;
}

}  // namespace

double reduce_bucket(const BucketJob& job, std::vector<Segment> piggybacked, Exchange& exchange) {
  const Span span(SpanKind::background, "bucket", [bucket = job.bucket] {
    return bucket != nullptr
               ? fmt::format("bucket {} ({} bytes)", bucket->index, bucket->flat.nbytes())
               : "ledger";
  });
  return exchange.reduce(job, std::move(piggybacked));
}

StepResult finish_step(const StepJob& job, Buckets& buckets, Exchange& exchange,
                       const Group& group) {
  const Weight weight = job.last_bucket.weight;
  StepResult result;
  std::vector<Segment> piggybacked = job.ledger.segments();
  append(piggybacked, job.buffers.pack_expected(job.has_samples, result.buffers));
  const double count = reduce_bucket(job.last_bucket, std::move(piggybacked), exchange);
  if (auto fault = find_fault(job, group)) return {.fault = std::move(fault)};

  // One more all-reduce, only if some rank has gradients or buffers that the others missed.
  const LateSums late = late_on_any_rank(job);
  std::vector<Segment> missed;
  for (const auto& [index, sum] : late) missed.push_back(exchange.segment_for(sum));
  append(missed,
         job.buffers.pack_unexpected(job.ledger, job.has_samples, count > 0, result.buffers));
  if (!missed.empty()) all_reduce_segments(group, missed, weight);
  if (!late.empty()) ++result.more_collectives;

  if (count > 0) {
    result.more_collectives += exchange.reduce_deferred(
        {job.ledger, buckets, late, job.last_bucket.ready, weight.scale / count});
    result.means = collect_means(job, buckets, late);
  } else {
    result.means.resize(job.parameters.size());
  }

  LayoutPlanner planner = job.planner;
  if (std::optional<Layout> layout = planner.revise(job.ledger, buckets, group)) {
    // The means move out first, so that the old buckets and the new never need room at once.
    for (Array& mean : result.means) {
      if (!mean.defined()) continue;
      const Array in_bucket =
          std::exchange(mean, empty_once(mean.shape(), mean.dtype(), mean.device()));
      mean.copy_(in_bucket);
    }
    buckets = Buckets(job.parameters.size());
    buckets = Buckets(job.parameters, std::move(*layout), group);
    result.has_rebuilt_buckets = true;
  }
  result.planner = planner.state();
  return result;
}

}  // namespace lockstep::detail
