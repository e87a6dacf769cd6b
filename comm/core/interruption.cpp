#include <atomic>

#include <lockstep/comm/core/interruption.h>

namespace lockstep::detail {
namespace {

std::atomic<bool (*)()> interruption_check = nullptr;

}  // namespace

void set_interruption_check(bool (*check)()) { interruption_check = check; }

bool is_interrupted() {
  thread_local Stopwatch since_last_check;
  const auto check = interruption_check.load();
  if (check == nullptr || since_last_check.elapsed() < between_interruption_checks) return false;
  since_last_check = {};
  return check();
}

}  // namespace lockstep::detail
