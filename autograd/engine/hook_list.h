#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include <lockstep/autograd/tensor.h>

namespace lockstep::detail {

/// Hooks in the order of registration. A hook may add or remove hooks while it runs.
template <class Signature>
class HookList {
 public:
  HookHandle add(std::function<Signature> hook) {
    std::erase_if(entries_, [](const auto& entry) { return entry->removed.load(); });
    const auto& entry = entries_.emplace_back(std::make_shared<Entry>());
    entry->hook = std::move(hook);
    return HookHandle([weak = std::weak_ptr(entry)] {
      if (const auto alive = weak.lock()) alive->removed = true;
    });
  }

  bool empty() const { return entries_.empty(); }

  template <class Call>
  void for_each(Call call) const {
    for (const auto& entry : std::vector(entries_)) {
      if (!entry->removed) call(entry->hook);
    }
  }

 private:
  struct Entry {
    std::function<Signature> hook;
    std::atomic<bool> removed = false;
  };
  std::vector<std::shared_ptr<Entry>> entries_;
};

using TensorHooks = HookList<Tensor(const Tensor&)>;

}  // namespace lockstep::detail
