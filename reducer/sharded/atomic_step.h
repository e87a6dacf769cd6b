// A sharded optimizer step that survives the death of any rank of one machine.
//
// The state is in shared memory, which lasts as long as any rank maps it. If a rank dies in a step,
// the survivors do one of two things.
//
// They roll forward if the step was made in place under an UndoLog, which is the faster way. That
// needs an optimizer whose updates they can repeat, and ranks that have no state of their own,
// since the dead rank never reaches the end of the step. Otherwise they roll back: the state is
// double-buffered, and a step reads one buffer and writes the other. Each rank puts its new weights
// in a shared staging buffer, and a barrier commits the step, after which each rank copies them
// with no help from the others.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include <lockstep/autograd/tensor.h>
#include <lockstep/comm/group.h>
#include <lockstep/reducer/sharded/undo_log.h>
#include <lockstep/reducer/sharded_optimizer.h>

namespace lockstep::detail {

/// While one lives, a sharded optimizer's state_dict() on this thread shows the shared buffers, and
/// gathers nothing. From then on the optimizer takes atomic steps.
class SharedStateView {
 public:
  [[nodiscard]] SharedStateView(bool are_alike, bool may_be_saved);
  SharedStateView(const SharedStateView&) = delete;
  SharedStateView& operator=(const SharedStateView&) = delete;
  ~SharedStateView();

  /// Null if none lives.
  static SharedStateView* current();

  bool ranks_are_alike;  ///< Whether any rank can stand in for the state of any other.
  /// False for a state that could be had again anyway. The next step then need not be atomic, which
  /// spares it the second buffers that a step needs until it has shown what state there is.
  bool is_needed;
  bool is_whole = true;  ///< False if some optimizer could show only this rank's slices.
};

class AtomicStep {
 public:
  /// For each parameter that has been updated, the number of arrays of state that that left.
  using StateSizes = std::map<std::size_t, std::size_t>;

  /// A collective. Null if the ranks cannot all share memory.
  static std::unique_ptr<AtomicStep> make(const Group&, const Tensors& parameters, StateSizes);

  /// This rank's slice of one entry of the state of a parameter, which is known by its number.
  struct Slice {
    std::size_t parameter;
    std::string name;
    std::reference_wrapper<Array> values;
  };
  /// Replaces each slice by the whole array. It is a collective only if some slice is not in shared
  /// memory yet. Returns false, and changes nothing, if there is no room.
  bool show_wholes(std::span<const Slice>);

  void allow_rolling_forward(bool is_allowed) { may_roll_forward_ = is_allowed; }

  /// Keeps an update of this rank's slice for commit().
  void update(std::size_t parameter, const Tensor& grad, const SliceUpdate& how) {
    pending_.push_back({parameter, grad, how});
  }
  /// Keeps an update of a whole parameter for after the commit.
  void defer(std::function<void()> update) { deferred_.push_back(std::move(update)); }
  /// A collective. `contents` is a digest of what the step updates. After rolling forward it
  /// returns normally, and the group's next collective throws.
  void commit(std::uint64_t contents);

  AtomicStep(Group group, Tensors parameters, UndoLog undo_log, StateSizes sizes)
      : group_(std::move(group)),
        parameters_(std::move(parameters)),
        staging_(parameters_.size()),
        undo_log_(std::move(undo_log)),
        state_sizes_(std::move(sizes)) {}

 private:
  struct DoubleBuffer {
    bool holds(const Array& slice) const;

    std::array<Array, 2> wholes;  ///< The first is the current one. The second may be undefined.
    /// This rank's slice of that, or the array that it is a copy of, and its version then.
    Array source;
    std::uint64_t source_version = 0;
  };
  using Key = std::pair<std::size_t, std::string>;
  struct Pending {
    std::size_t parameter;
    Tensor grad;
    SliceUpdate how;
  };

  Array own_slice(const Array& whole) const;
  /// A collective, unless those parameters have their staging and second buffers already.
  bool allocate_spare_buffers(std::span<const Pending>);
  bool allocate_buffers(std::span<const Slice>);

  bool can_roll_forward(const Pending&) const;
  void step_in_place(std::span<const Pending>);
  void step_into_second_buffers(const Pending&);
  void step_unprotected(std::span<const Pending>, std::uint64_t contents);

  Group group_;
  Tensors parameters_;
  std::vector<Array> staging_;
  std::map<Key, DoubleBuffer> buffers_;
  bool is_out_of_room_ = false;
  UndoLog undo_log_;
  bool may_roll_forward_ = false;
  StateSizes state_sizes_;
  std::vector<Pending> pending_;
  std::vector<std::function<void()>> deferred_;
};

}  // namespace lockstep::detail
