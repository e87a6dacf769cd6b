// What the communication thread does at the end of a step.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <lockstep/reducer/core/buffer_reducer.h>
#include <lockstep/reducer/core/exchange.h>
#include <lockstep/reducer/core/layout_planner.h>

namespace lockstep::detail {

/// All that the thread of backward knows about a step that has ended on this rank.
struct StepJob {
  std::span<const NamedArray> parameters;
  const BufferReducer& buffers;
  const LayoutPlanner& planner;
  BucketJob last_bucket;
  LateSums late_sums;
  Ledger ledger;
  bool has_samples;
  /// The details behind this rank's figures in the ledger.
  std::optional<std::string> failure;
  std::int64_t optimizer_steps;
};

struct StepResult {
  /// What went wrong on any rank, in the same words on all. With it, nothing else is set.
  std::optional<std::string> fault;
  std::vector<Array> means;  ///< For each parameter, and undefined if no rank used it.
  PackedBuffers buffers;
  LayoutPlanner::State planner;
  std::size_t more_collectives = 0;  ///< Those that carried gradients, beyond one for each bucket.
  bool has_rebuilt_buckets = false;
};

/// Exchange::reduce(), as a span of the trace.
double reduce_bucket(const BucketJob&, std::vector<Segment> piggybacked, Exchange&);

/// Reduces the last bucket and the ledger, and then whatever the ledger shows to be left. It may
/// rebuild `buckets`, and changes nothing else of the Reducer's.
StepResult finish_step(const StepJob&, Buckets& buckets, Exchange&, const Group&);

}  // namespace lockstep::detail
