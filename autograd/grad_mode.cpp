#include <utility>

#include <lockstep/autograd/grad_mode.h>

namespace lockstep {
namespace {
thread_local bool grad_enabled = true;
}  // namespace

bool is_grad_enabled() { return grad_enabled; }

GradMode::GradMode(bool enabled) : previous_(std::exchange(grad_enabled, enabled)) {}
GradMode::~GradMode() { grad_enabled = previous_; }

}  // namespace lockstep
