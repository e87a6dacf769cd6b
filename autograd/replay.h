#pragma once

#include <functional>
#include <memory>
#include <vector>

#include <lockstep/array/journal.h>
#include <lockstep/array/scoped.h>
#include <lockstep/autograd/autocast.h>
#include <lockstep/autograd/function.h>

namespace lockstep::detail {

/// The segment of one checkpoint. The nodes of its first run stay in the graph, as those of a plain
/// call would, but without their saved tensors. A second run makes twins of them, whose saved
/// tensors they take.
class Replay : public std::enable_shared_from_this<Replay> {
 public:
  using Code = std::function<Tensors(const Tensors&)>;

  /// While one lives, no segment notices what this thread does.
  class Pause {
   public:
    [[nodiscard]] Pause();

   private:
    Scoped<Replay*> none_;
  };

  /// The one that is running on this thread, or null.
  static Replay* current();

  explicit Replay(Code code) : code_(std::move(code)) {}
  Tensors run_first(const Tensors& inputs);
  void run_again();

  /// Whether running it again calls a collective, in which every rank must then take part.
  bool communicates() const { return communicates_; }

  void note_collective() { communicates_ = true; }
  void note_reads(const Tensors&);
  void note_node(const std::shared_ptr<Function>&);

 private:
  /// A tensor from outside that the first run used.
  struct Read {
    std::weak_ptr<Storage> storage;
    std::uint64_t version;
    Shape shape;
  };

  void keep_inputs(const Tensors&);
  void require_reads_unchanged() const;

  Code code_;
  bool autocasts_ = is_autocast_enabled();
  bool communicates_ = false;
  Journal journal_;
  std::shared_ptr<Function> inputs_;  ///< As saved tensors, so that an outer segment can drop them.
  std::vector<Read> reads_;
  std::vector<std::weak_ptr<Function>> nodes_;
  std::vector<std::shared_ptr<Function>>* twins_ = nullptr;  ///< During a second run.
};

}  // namespace lockstep::detail
