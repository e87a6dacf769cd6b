// How `lockstep status` finds a user's jobs on one machine: each rank keeps a file in a folder that
// is that user's alone. Its lines are the job's secret, and the addresses of its coordinators.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include <lockstep/base/file.h>
#include <lockstep/comm/control/heartbeat.h>
#include <lockstep/comm/control/secret.h>

namespace lockstep::detail::control {

struct JobEntry {
  std::string job;  ///< As job_name() gives it.
  Secret secret;
  std::vector<std::string> addresses;
  std::filesystem::path file;
};

std::string job_name(std::uint64_t job);

/// One rank's file in the registry. It is locked while its process lives, so a file that is not
/// locked is stale.
class Registration {
 public:
  /// Throws if the folder is not safe, or cannot be written.
  Registration(const JobEntry&, int rank);
  Registration(const Registration&) = delete;
  Registration& operator=(const Registration&) = delete;
  ~Registration();

 private:
  Descriptor folder_;
  std::string name_;
  Descriptor file_;
};

/// One entry for each job. It removes stale files.
std::vector<JobEntry> list_jobs();

/// Asks all of a job's coordinators at once, and takes the first answer. Throws if none comes.
JobStatus ask_for_status(const JobEntry&);

}  // namespace lockstep::detail::control
