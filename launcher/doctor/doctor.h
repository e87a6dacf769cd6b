// `lockstep doctor`: would a job work on this machine, and if not, what is the cure?
#pragma once

#include <string>
#include <vector>

#include <lockstep/launcher/run/system/scratch.h>

namespace lockstep::launcher::doctor {

enum class Health { ok, warning, problem };

struct Finding {
  Health health;
  std::string subject;
  std::string fact;
  std::string cure = {};
};
using Findings = std::vector<Finding>;

Findings check_mpi();
/// What would carry a job between machines. It starts MPI, which must be known to work.
Finding check_transport(const Scratch&);
Findings check_shared_memory();
Findings check_gpus();
Findings check_network();
bool has_infiniband();

/// One rank of the job that check_mpi() starts. Rank 0 writes the thread level to `answer`.
int run_trial_rank(const std::string& answer);

}  // namespace lockstep::launcher::doctor
