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

/// Prints all findings, and returns 1 if any is a problem.
int examine();
/// One rank of the job that check_mpi() starts. Rank 0 writes the thread level to `answer`.
int act_as_patient(const std::string& answer);
/// What check_mpi() tries in one process when its job has failed.
int start_and_end_mpi();

}  // namespace lockstep::launcher::doctor
