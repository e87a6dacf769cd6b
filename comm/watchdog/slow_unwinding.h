#pragma once

#include <lockstep/base/polling.h>

namespace lockstep::detail::watchdog {

/// For a host whose programs save their work while an exception unwinds, as Python's do. After a
/// verdict this process has `limit` to end by itself, and `lockstep run` waits for it. If the
/// verdict blames `rank`, the process gets `signal_at_fault`, on which the host can print its
/// stack.
void allow_slow_unwinding(int rank, Seconds limit, int signal_at_fault);

}  // namespace lockstep::detail::watchdog
