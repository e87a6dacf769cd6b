#pragma once

#include <launch.pb.h>

#include <lockstep/launcher/run/job/open_mpi.h>
#include <lockstep/launcher/run/settings.h>

namespace lockstep::launcher {

/// How many ranks the machines before this one have.
int first_rank(const launch::World&, int machine);

/// The command, variables and processors of each rank of this machine.
launch::Plan plan_ranks(const Settings&, const launch::World&, const Scratch&, const OpenMpi&,
                        const Environment& of_user);

}  // namespace lockstep::launcher
