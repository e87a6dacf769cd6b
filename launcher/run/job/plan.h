#pragma once

#include <launch.pb.h>

#include <lockstep/launcher/run/job/open_mpi.h>
#include <lockstep/launcher/run/job/settings.h>

namespace lockstep::launcher {

/// How many ranks the machines before this one have.
int first_rank(const launch::World&, int machine);

/// The command, variables and processors of each rank of this machine.
launch::LaunchSpec make_launch_spec(const Settings&, const launch::World&, const Scratch&,
                                    const OpenMpi&, const Environment& user_environment);

}  // namespace lockstep::launcher
