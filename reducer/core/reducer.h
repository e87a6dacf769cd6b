// The Reducer averages gradients over the ranks while backward still runs.
//
// On the thread of backward, the Accumulator sums each gradient into its slot in the Buckets. A
// bucket that waits for no more goes as a job to the group's communication thread, where an
// Exchange reduces it. The last job also carries the Ledger, and returns the step's result.
//
// Readiness decides when a bucket is sent, never whether the answer is right: what misses its
// bucket is sent afterwards, once the ledger has told every rank about it. docs/reducer.md has the
// protocol.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <lockstep/reducer/core/agreement.h>
#include <lockstep/reducer/core/history.h>
#include <lockstep/reducer/core/progress.h>
#include <lockstep/reducer/core/step_job.h>
#include <lockstep/reducer/step_stats.h>

namespace lockstep::detail {

/// As in DdpOptions, and the same on all ranks.
struct ReducerOptions {
  std::size_t bucket_bytes;  ///< 0 leaves it to the Reducer.
  std::int64_t checksum_interval;
  ExchangeOptions exchange = {};
  bool overlap = true;
};

/// It knows Arrays only, so any framework can feed it. A pass is begin(), any number of announce()
/// and receive(), and then either end_locally() or flush(), close() and wait().
class Reducer {
 public:
  /// A collective. `trainable` says which parameters start with a slot.
  Reducer(std::vector<NamedArray> parameters, const std::vector<bool>& trainable,
          const std::vector<ReplicatedBuffer>& buffers, const Group&, ReducerOptions);

  /// `count` is the number of samples that the pass's loss is a mean over.
  void begin(std::optional<double> count);
  /// A gradient for `parameter` is on its way.
  void announce(std::size_t parameter, bool nested);
  /// The gradient has come; it is undefined if it turned out that there is none.
  void receive(std::size_t parameter, const Array& gradient);
  /// Sends, in order, the buckets that wait for nothing. The last always waits for close().
  void send_ready_buckets();
  /// The pass is over, and its gradients stay in the accumulator.
  void end_locally() { progress_.end_local_backward(); }

  /// Sends all buckets but the last, and waits for this rank's device. It throws any error of a
  /// kernel that shows only now; the caller then marks the step as failed, and goes on to close().
  void flush();
  /// Sends all the rest and the ledger, without waiting. What goes wrong here fails the step.
  void close(const std::vector<bool>& trainable);
  /// The mean for each parameter that any rank used, valid until the next pass, in sum_dtype(). If
  /// anything went wrong anywhere, it throws a GroupError on every rank. Either way the sums start
  /// afresh.
  std::vector<Array> wait();

  std::map<std::string, Array> state_dict() const;
  void load_state_dict(const std::map<std::string, Array>&);  ///< A collective.

  Accumulator& accumulator() { return accumulator_; }
  ReplicaCheck& replica_check() { return replica_check_; }
  const Group& group() const { return group_; }
  const ReducerOptions& options() const { return options_; }
  StepStats last_step() const { return stats_; }

 private:
  void expect(std::size_t parameter, int gradients);
  void attempt(const std::function<void()>&);
  BucketJob close_next_bucket();
  void send_next_bucket();
  void send_all_but_last();
  void submit(std::function<void()> job);
  StepJob make_step_job(const std::vector<bool>& trainable);
  void announce_layout();

  const std::vector<NamedArray> parameters_;
  const Group group_;
  const ReducerOptions options_;
  const bool overlaps_;
  const bool all_on_host_;

  Buckets buckets_;
  Accumulator accumulator_;
  std::unique_ptr<Exchange> exchange_;
  BufferReducer buffers_;
  LayoutPlanner planner_;
  std::vector<NestedGuess> guesses_;  ///< For each parameter.
  ReplicaCheck replica_check_;
  ReducerProgress progress_;

  // These belong to the present step.
  std::vector<Work> in_flight_;
  std::optional<StepJob> step_job_;
  StepResult result_;  ///< The last job sets it, and wait() reads it once that job has ended.
  std::uint64_t collectives_before_ = 0;
  StepStats stats_;
};

}  // namespace lockstep::detail
