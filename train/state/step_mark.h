// What a rank keeps of the last step boundary, so that it can still save that state after a peer
// has failed, with no collective.
//
// What DistributedDataParallel keeps the same on all ranks is only referred to, since it does not
// change before a step's last collective, and version counters tell if it has. The rest may change
// early in a step, or differ between ranks, and is copied.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include <lockstep/train/state/parts.h>

namespace lockstep::detail {

class Synchronizer;

/// For each array that identifies a generator's stream, its value on each rank at the first mark.
/// Ranks that reseed alike stay that far apart.
using GeneratorIds = std::map<std::string, std::vector<std::int64_t>>;

struct StepMark {
  /// Whether the arrays that it refers to are whole, and still as they were. A writer bumps the
  /// version first, so what was read before a true answer is sound, as with a seqlock.
  bool is_intact() const;
  bool has_nan_weights() const;
  /// The state of all the ranks, if they differ only in their generators' streams.
  Snapshot to_snapshot() const;

  Snapshot replicated;
  std::vector<std::uint64_t> versions;  ///< In the order of its arrays.
  bool is_whole = true;
  bool is_fully_sharded = false;  ///< Then it is not whole, and refers to no array.
  std::vector<Array> weights;
  std::uint64_t divergences = 0;  ///< How often replicas had been found to differ.

  int rank = 0;
  std::string own;              ///< The other arrays, packed.
  std::int64_t own_digest = 0;  ///< Equal on ranks that differ only in their generators' streams.
  std::shared_ptr<const GeneratorIds> generator_ids;
};

class StepMarker {
 public:
  explicit StepMarker(Group group) : group_(std::move(group)) {}

  void add_wrapper(const std::string& part, Synchronizer&);
  void add_optimizer(const std::string& part, const optim::Optimizer&);
  void add_generator(const std::string& part);
  /// For a value that is the same on all ranks, and whose array is never changed.
  void add_replicated_value(const std::string& name);

  /// The first two calls are collectives, and so is one after an optimizer has got new kinds of
  /// state. A mark that is not needed will never be saved.
  StepMark mark(std::int64_t step, const StateParts&, bool ranks_are_alike, bool is_needed);

 private:
  /// The addresses of the arrays that no step changes early.
  std::unordered_set<const void*> find_replicated(StepMark&);
  std::int64_t digest_of(const NamedArrays& own);

  Group group_;
  std::vector<Synchronizer*> wrappers_;
  std::map<std::string, const optim::Optimizer*> optimizers_;
  std::set<std::string> replicated_parts_;
  std::set<std::string> replicated_values_;
  std::vector<std::string> generator_id_names_;
  std::shared_ptr<const GeneratorIds> generator_ids_;
  std::unordered_map<const void*, std::uint64_t> buffer_versions_;
};

}  // namespace lockstep::detail
