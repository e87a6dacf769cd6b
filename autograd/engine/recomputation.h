#pragma once

#include <functional>
#include <memory>
#include <vector>

#include <lockstep/array/core/side_effect_log.h>
#include <lockstep/autograd/autocast.h>
#include <lockstep/autograd/function.h>
#include <lockstep/base/scoped.h>

namespace lockstep::detail {

/// The segment of one checkpoint(). checkpoint.cpp says how it is recomputed.
class Recomputation : public std::enable_shared_from_this<Recomputation> {
 public:
  using Code = std::function<Tensors(const Tensors&)>;

  /// While one lives, this thread's ops and side effects belong to no segment.
  class Pause {
   public:
    [[nodiscard]] Pause();

   private:
    Scoped<Recomputation*> none_;
    SideEffectLog::Pause no_side_effects_;
  };

  /// The segment that is running on this thread, or null.
  static Recomputation* current();

  /// Whether a segment is running on this thread, and `tensor` has memory from before it. The
  /// history, hooks and gradient of such a tensor cannot be wound back for a second run.
  static bool is_outside(const Tensor& tensor);
  static bool is_second_run();

  explicit Recomputation(Code code) : code_(std::move(code)) {}
  Tensors run_first(const Tensors& inputs);
  void run_again();

  /// Whether running it again calls a collective, in which every rank must then take part.
  bool communicates() const { return communicates_; }

  void note_collective() { communicates_ = true; }
  void note_node(const std::shared_ptr<Function>&);

 private:
  void keep_inputs(const Tensors&);

  Code code_;
  bool autocasts_ = is_autocast_enabled();
  bool communicates_ = false;
  SideEffectLog side_effects_;
  std::shared_ptr<Function> inputs_;  ///< As saved tensors, so that an outer segment can drop them.
  std::vector<std::weak_ptr<Function>> nodes_;
  std::vector<std::shared_ptr<Function>>* recomputed_ = nullptr;  ///< During a second run.
};

}  // namespace lockstep::detail
