#pragma once

#include <functional>

namespace lockstep::detail::watchdog {

/// For a host whose programs save their work while an exception unwinds, as Python's do. After a
/// verdict, a process that soon `has_got_an_error` has a minute to end by itself, and `lockstep
/// run` waits for it. If the verdict blames `rank`, the process gets `signal_at_fault`, on which
/// the host can print its stack.
void allow_slow_unwinding(int rank, int signal_at_fault, std::function<bool()> has_got_an_error);

}  // namespace lockstep::detail::watchdog
