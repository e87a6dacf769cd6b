#include <pthread.h>

#include <algorithm>
#include <exception>

#include <lockstep/array/core/format.h>
#include <lockstep/autograd/engine/engine.h>
#include <lockstep/autograd/engine/node.h>
#include <lockstep/autograd/engine/task.h>
#include <lockstep/base/scoped.h>

namespace lockstep::detail {
namespace {

thread_local Task* current_task = nullptr;

/// Turns runaway nesting into an error while there is still stack enough to throw it.
void require_stack_room() {
  static thread_local const std::uintptr_t limit = [] {
    pthread_attr_t attributes;
    void* lowest = nullptr;
    std::size_t size = 0;
    if (pthread_getattr_np(pthread_self(), &attributes) != 0) return std::uintptr_t{0};
    pthread_attr_getstack(&attributes, &lowest, &size);
    pthread_attr_destroy(&attributes);
    return reinterpret_cast<std::uintptr_t>(lowest) + std::min<std::size_t>(size / 4, 512 << 10);
  }();
  if (reinterpret_cast<std::uintptr_t>(__builtin_frame_address(0)) < limit) {
    fail("backward: backwards are nested too deeply for this thread's stack (see ulimit -s)");
  }
}

Tensors run_task(const Request& request, Pass& pass) {
  Task task(request, pass, current_task);
  const Scoped current(current_task, &task);
  return task.run();
}

}  // namespace

std::string message_of(const std::exception_ptr& failure) {
  try {
    std::rethrow_exception(failure);
  } catch (const std::exception& error) {
    return error.what();
  } catch (...) {
    return "an exception of unknown type";
  }
}

Tensors run_pass(const Request& request, Pass& pass, std::exception_ptr failure) {
  const auto attempt = [&failure](const auto& action) {
    try {
      action();
    } catch (...) {
      if (!failure) failure = std::current_exception();
    }
  };

  Tensors answers;
  attempt([&] { answers = run_task(request, pass); });

  // Whatever happened, every listener gets to finish: other ranks are waiting for it.
  std::ranges::sort(pass.listeners, {}, &PassListener::creation_order);
  for (const auto& listener : pass.listeners) attempt([&] { listener->flush(); });
  const auto message = failure ? std::optional(message_of(failure)) : std::nullopt;
  for (const auto& listener : pass.listeners) attempt([&] { listener->close(message); });
  for (const auto& listener : pass.listeners) attempt([&] { listener->wait(); });
  if (failure) std::rethrow_exception(failure);
  return answers;
}

Tensors run_backward(const Request& request) {
  if (current_task != nullptr) {
    require_stack_room();
    return run_task(request, current_task->pass());
  }
  Pass pass;
  return run_pass(request, pass);
}

bool is_in_backward() { return current_task != nullptr; }

bool is_pruned(const Function& function, const Edge& edge) {
  return current_task != nullptr && current_task->is_pruned(function, edge);
}

Array gradient_buffer(const Function& function, std::size_t input) {
  const Edge& edge = node_of(function).edges[input];
  if (current_task != nullptr) {
    if (Array place = current_task->destination(function, edge); place.defined()) return place;
  }
  const Spec& spec = spec_of(edge);
  return Array::empty(spec.shape, spec.dtype, spec.device);
}

Tensor hand_over(const Function& function, std::size_t input, Tensor gradient) {
  const Edge& edge = node_of(function).edges[input];
  const bool has_gone =
      current_task != nullptr && current_task->deliver_at_once(function, edge, gradient);
  return has_gone ? Tensor() : std::move(gradient);
}

}  // namespace lockstep::detail
