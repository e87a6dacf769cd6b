// A process cannot clean up after its own SIGKILL, so the launcher is two. The guard is the one
// that the user started, and only passes signals on. The worker, in a session of its own, does the
// work. Whichever outlives the other ends the job's processes and removes its files.
#pragma once

#include <functional>

#include <lockstep/base/file.h>
#include <lockstep/launcher/run/system/scratch.h>

namespace lockstep::launcher {

/// Runs `work` in the worker, and returns its exit code in the guard. Call it before any thread
/// runs. A signal that asks the job to stop arrives as a byte on the descriptor, which ends when
/// the guard has died; `work` must then return at once.
int run_guarded(const Scratch&, const std::function<int(const detail::Descriptor& signals)>& work);

}  // namespace lockstep::launcher
