#include <utility>

#include <lockstep/autograd/autocast.h>

namespace lockstep {
namespace {
thread_local bool autocast_enabled = false;
}  // namespace

bool is_autocast_enabled() { return autocast_enabled; }

Autocast::Autocast(bool enabled) : previous_(std::exchange(autocast_enabled, enabled)) {}
Autocast::~Autocast() { autocast_enabled = previous_; }

}  // namespace lockstep
