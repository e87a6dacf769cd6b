// `lockstep doctor`: would a job work on this machine, and if not, what is the cure?
#pragma once

#include <string>
#include <vector>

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
Findings check_shared_memory();
Findings check_gpus();
Findings check_network();

/// One rank of the job that check_mpi() starts. Rank 0 writes the thread level to `answer`.
int run_trial_rank(const std::string& answer);

}  // namespace lockstep::launcher::doctor
