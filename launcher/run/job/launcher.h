// `lockstep run`. Each machine has an Agent, which starts and watches the processes there. One
// machine also has the Coordinator, which decides when a world of ranks opens and closes. A job on
// one machine has both, and no network between them.
#pragma once

#include <lockstep/launcher/run/job/settings.h>

namespace lockstep::launcher {

/// Returns the exit code.
int run_job(const Settings&);

}  // namespace lockstep::launcher
