// A sharded optimizer step that survives the death of any rank of one machine.
//
// The state is double-buffered in shared memory, which lasts as long as any rank maps it. A step
// reads one buffer and writes the other, and writes its slices of the new weights to a staging
// buffer there too. A barrier then commits the step, as in two-phase commit. Before it, the weights
// and the earlier state are whole. After it, each rank copies the new weights with no help from the
// others.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <lockstep/autograd/tensor.h>
#include <lockstep/comm/group.h>
#include <lockstep/reducer/sharded_optimizer.h>

namespace lockstep::detail {

/// While one lives, a sharded optimizer's state_dict() on this thread shows the shared buffers, and
/// gathers nothing. From then on the optimizer takes atomic steps.
class SharedStateView {
 public:
  [[nodiscard]] SharedStateView();
  SharedStateView(const SharedStateView&) = delete;
  SharedStateView& operator=(const SharedStateView&) = delete;
  ~SharedStateView();

  /// Null if none lives.
  static SharedStateView* current();

  bool is_whole = true;  ///< False if some optimizer could show only this rank's slices.
};

class AtomicStep {
 public:
  /// A collective. Null if the ranks cannot all share memory that holds these `parameters`.
  static std::unique_ptr<AtomicStep> make(const Group&, const Tensors& parameters);

  /// This rank's slice of one entry of the state of a parameter, which is known by its number.
  struct Slice {
    std::size_t parameter;
    std::string name;
    std::reference_wrapper<Array> values;
  };
  /// Replaces each slice by the whole array. It is a collective only if some slice is not in shared
  /// memory yet. Returns false, and changes nothing, if there is no room.
  bool show_wholes(std::span<const Slice>);

  void update(std::size_t parameter, const Tensor& grad, const SliceUpdate&);
  /// Keeps an update of a whole parameter for after the commit.
  void defer(std::function<void()> update) { deferred_.push_back(std::move(update)); }
  /// A collective. `contents` is a digest of what the step has updated.
  void commit(std::uint64_t contents);

  AtomicStep(Group group, Tensors parameters)
      : group_(std::move(group)), parameters_(std::move(parameters)) {}

 private:
  struct DoubleBuffer {
    bool holds(const Array& slice) const;

    std::array<Array, 2> wholes;  ///< The first is the current one.
    /// This rank's slice of that, or the array that it is a copy of, and its version then.
    Array source;
    std::uint64_t source_version = 0;
  };
  using Key = std::pair<std::size_t, std::string>;

  Array own_slice(const Array& whole) const;
  bool allocate_staging();
  /// A collective if the parameter has been thawed or converted since.
  bool has_staging_for(std::size_t number);
  bool allocate_buffers(std::span<const Slice>);

  Group group_;
  Tensors parameters_;
  std::vector<Array> staging_;
  std::map<Key, DoubleBuffer> buffers_;
  bool is_out_of_room_ = false;
  std::vector<std::size_t> staged_;
  std::vector<std::function<void()>> deferred_;
};

}  // namespace lockstep::detail
