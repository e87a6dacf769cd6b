// The two thread-local modes that change what an op does: grad mode and autocast.
#include <utility>

#include <lockstep/autograd/autocast.h>
#include <lockstep/autograd/grad_mode.h>

namespace lockstep {
namespace {
thread_local bool grad_enabled = true;
thread_local bool autocast_enabled = false;
}  // namespace

bool is_grad_enabled() { return grad_enabled; }

GradMode::GradMode(bool enabled) : previous_(std::exchange(grad_enabled, enabled)) {}
GradMode::~GradMode() { grad_enabled = previous_; }

bool is_autocast_enabled() { return autocast_enabled; }

Autocast::Autocast(bool enabled) : previous_(std::exchange(autocast_enabled, enabled)) {}
Autocast::~Autocast() { autocast_enabled = previous_; }

}  // namespace lockstep
