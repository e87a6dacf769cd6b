#pragma once

#include <launch.pb.h>

#include <lockstep/launcher/run/job/settings.h>
#include <lockstep/launcher/run/system/scratch.h>

namespace lockstep::launcher {

/// What this machine tells the coordinator of itself.
launch::Join introduce(const Settings&, const Scratch&);

}  // namespace lockstep::launcher
