#include <cstdio>
#include <vector>

#include <lockstep/array/core/format.h>
#include <lockstep/autograd/debug/observers.h>
#include <lockstep/autograd/grad_mode.h>
#include <lockstep/autograd/ops.h>
#include <lockstep/base/environment.h>
#include <lockstep/base/launcher_environment.h>

namespace lockstep {
namespace {

thread_local std::vector<const std::function<void(const BackwardEvent&)>*> callbacks;

std::string summary(const Tensors& gradients) {
  const NoGrad unrecorded;
  std::string text;
  for (const Tensor& gradient : gradients) {
    text += text.empty() ? " " : ", ";
    if (!gradient.defined()) {
      text += "none";
      continue;
    }
    const auto norm = sqrt(gradient.to(Dtype::float64).pow(2).sum()).item<double>();
    text += fmt::format("{} norm {:.4g}", gradient.shape(), norm);
  }
  return text;
}

bool prints_trace() {
  static const bool wanted = detail::environment_number("LOCKSTEP_TRACE_BACKWARD").value_or(0) != 0;
  return wanted;
}

void print_trace(const BackwardEvent& event) {
  const bool done = event.grad_inputs != nullptr;
  if (done && event.grad_inputs->empty()) return;
  const auto rank = detail::launcher_rank();
  const std::string line =
      fmt::format("{}backward: {:{}}{} {}{}\n", rank ? fmt::format("rank {}: ", *rank) : "", "",
                  2 * event.depth, event.function.name(), done ? "gives" : "gets",
                  summary(done ? *event.grad_inputs : event.grad_outputs));
  std::fputs(line.c_str(), stderr);
}

}  // namespace

bool detail::has_observers() { return prints_trace() || !callbacks.empty(); }

void detail::notify_observers(const BackwardEvent& event) {
  if (prints_trace()) print_trace(event);
  if (callbacks.empty()) return;
  for (const auto* callback : std::vector(callbacks)) (*callback)(event);
}

BackwardObserver::BackwardObserver(std::function<void(const BackwardEvent&)> callback)
    : callback_(std::move(callback)) {
  callbacks.push_back(&callback_);
}

BackwardObserver::~BackwardObserver() { std::erase(callbacks, &callback_); }

}  // namespace lockstep
