#pragma once

#include <queue>
#include <tuple>
#include <vector>

#include <lockstep/autograd/engine/engine.h>
#include <lockstep/autograd/engine/node_arena.h>

namespace lockstep::detail {

/// The walk over the graph for one Request.
class Task {
 public:
  /// `outer` is the task whose node started this one, if any.
  Task(const Request&, Pass&, const Task* outer);

  /// Returns the wanted gradients.
  Tensors run();

  Pass& pass() const { return pass_; }
  bool is_pruned(const Function& function, const Edge& edge);
  /// The sink's own memory, if `edge` brings a leaf all of its gradient and it may go straight in.
  Array destination(const Function& function, const Edge& edge);
  /// Runs the leaf behind `edge` now, if it has a sink and nobody could tell the difference.
  bool deliver_at_once(const Function& function, const Edge& edge, const Tensor& gradient);

 private:
  struct Visit {
    Function* function = nullptr;  ///< The roots keep it alive.
    std::tuple<bool, std::uint64_t, std::uint64_t> priority;
    std::size_t dependencies = 0;  ///< Edges into the node whose gradient has yet to come.
    Tensors gradients;             ///< The sum so far, for each output.
    bool runs = true;
    std::vector<std::size_t> answers;  ///< The wanted gradients that are this node's.
    bool matters() const { return runs || !answers.empty(); }
  };
  struct ByPriority {
    bool operator()(const Visit* a, const Visit* b) const { return a->priority < b->priority; }
  };

  /// Null unless the node behind `edge` runs, or has a wanted gradient.
  Visit* visit_behind(const Edge& edge);
  std::vector<Visit*> discover();
  void prune(std::vector<Visit*>&);
  void announce(const Visit&);
  void deliver(const Edge&, Tensor gradient);
  void process(Visit&);
  void process_leaf(Visit&, Tensors& gradients);
  Tensors call_weighted(Function&, Tensors& grad_outputs);
  void notify_listeners() const;
  std::shared_ptr<GradientSink> direct_sink(const Function&, const Edge&);

  const Request& request_;
  Pass& pass_;
  int depth_;
  /// Whether gradients carry the pass's weight, as they do inside a node that communicates.
  bool weighted_;
  const Function* running_ = nullptr;
  const Function* freed_ = nullptr;  ///< One that is to run, but has lost its saved tensors.
  /// By Node::sequence, so that neighbours in the graph are neighbours in the table.
  TapeMap<std::uint64_t, Visit> visits_;
  std::priority_queue<Visit*, std::vector<Visit*>, ByPriority> ready_;
  Tensors answers_;
};

}  // namespace lockstep::detail
