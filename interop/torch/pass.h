// How the adapter learns that a backward begins, what it will reach, and that it ends or throws.
#pragma once

#include <torch/csrc/autograd/engine.h>

#include <algorithm>
#include <cstddef>
#include <exception>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <unordered_set>
#include <utility>
#include <vector>

#include <lockstep/interop/torch/synchronizer.h>

namespace lockstep::detail::libtorch {

using torch::autograd::edge_list;
using torch::autograd::variable_list;

/// For each wrapper, its parameters that lie under `roots` and, unless it is empty, in `only`.
inline std::map<Synchronizer*, std::vector<std::size_t>> find_parameters(const edge_list& roots,
                                                                         const edge_list& only) {
  using torch::autograd::Node;
  std::unordered_set<const Node*> wanted;
  for (const auto& edge : only) wanted.insert(edge.function.get());
  std::unordered_set<const Node*> seen;
  std::vector<const Node*> open;
  const auto follow = [&](const edge_list& edges) {
    for (const auto& edge : edges) {
      const Node* node = edge.function.get();
      if (node != nullptr && seen.insert(node).second) open.push_back(node);
    }
  };

  std::map<Synchronizer*, std::vector<std::size_t>> found;
  for (follow(roots); !open.empty();) {
    const Node* node = open.back();
    open.pop_back();
    follow(node->next_edges());
    const auto* hook = dynamic_cast<Synchronizer::Hook*>(node->tensor_post_acc_grad_hooks().get());
    if (hook != nullptr && (only.empty() || wanted.contains(node))) {
      found[&hook->owner].push_back(hook->index);
    }
  }
  return found;
}

/// An outermost backward, with all that are nested in it.
class Pass {
 public:
  /// `certain` takes part even if no parameter of its is reached.
  explicit Pass(std::optional<double> count = {}, Synchronizer* certain = nullptr)
      : count_(count), certain_(certain) {}

  static Pass*& current() {
    thread_local Pass* pass = nullptr;
    return pass;
  }

  /// Ends every wrapper's pass, whatever happens. It throws the first failure.
  void run(const std::function<void()>& backward) {
    if (current() != nullptr) {
      throw Error(
          "backward: a count belongs to a whole backward, so it cannot be given inside one");
    }
    current() = this;
    attempt(backward);
    current() = nullptr;
    if (certain_ != nullptr) attempt([&] { join(*certain_, {}); });
    // Ranks must wait for the wrappers in one order, where MPI allows groups no threads.
    std::ranges::sort(members_, {}, &Synchronizer::creation_order);
    const std::optional<std::string> reason = reason_;
    for (Synchronizer* member : members_) attempt([&] { member->end(reason); });
    if (failure_) std::rethrow_exception(failure_);
  }

  /// A backward is about to run. Nested ones come too late to tell the buckets what to wait for.
  void meet(const edge_list& roots, const edge_list& only) {
    const bool nested = std::exchange(has_met_, true);
    for (auto& [synchronizer, coming] : find_parameters(roots, only)) {
      if (nested) coming.clear();
      join(*synchronizer, coming);
    }
  }

 private:
  void join(Synchronizer& synchronizer, const std::vector<std::size_t>& coming) {
    if (std::ranges::find(members_, &synchronizer) != members_.end()) return;
    synchronizer.enter();
    members_.push_back(&synchronizer);
    synchronizer.begin(count_, coming);
  }

  void attempt(const std::function<void()>& action) {
    const auto keep = [&](const char* reason) {
      if (failure_) return;
      failure_ = std::current_exception();
      reason_ = reason;
    };
    try {
      action();
    } catch (const c10::Error& error) {
      keep(error.what_without_backtrace());
    } catch (const std::exception& error) {
      keep(error.what());
    } catch (...) {
      keep("an unknown exception");
    }
  }

  std::optional<double> count_;
  Synchronizer* certain_;
  std::vector<Synchronizer*> members_;
  bool has_met_ = false;
  std::exception_ptr failure_;
  std::optional<std::string> reason_;
};

/// Stands before LibTorch's engine, which still does all the work. Hooks alone would never hear of
/// a backward that throws, and the other ranks would wait for it.
class PassEngine final : public torch::autograd::Engine {
 public:
  static void install() {
    const Engine* present = &get_default_engine();
    if (present != &get_base_engine() && present != &instance()) {
      throw Error("DistributedDataParallel: LibTorch's engine has been replaced, as Python does");
    }
    torch::autograd::set_default_engine_stub(instance);
  }

  variable_list execute(const edge_list& roots, const variable_list& seeds, bool keep_graph,
                        bool create_graph, bool accumulate_grad, const edge_list& only) override {
    variable_list results;
    const auto backward = [&] {
      if (accumulate_grad) Pass::current()->meet(roots, only);
      results =
          get_base_engine().execute(roots, seeds, keep_graph, create_graph, accumulate_grad, only);
    };
    if (Pass::current() != nullptr) {
      backward();
    } else {
      Pass().run(backward);
    }
    return results;
  }

 private:
  static Engine& instance() {
    static PassEngine engine;
    return engine;
  }
};

}  // namespace lockstep::detail::libtorch
