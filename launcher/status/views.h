// How `lockstep status` shows what it has learnt.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include <lockstep/comm/control/heartbeat.h>

namespace lockstep::launcher {

struct QueriedJob {
  std::string name;
  std::vector<std::string> addresses;
  std::filesystem::path secret_file;
  std::optional<detail::watchdog::JobStatus> status;
  std::string problem;  ///< Why there is no status.
};

std::string as_tables(const std::vector<QueriedJob>&);
/// On one line.
std::string as_json(const std::vector<QueriedJob>&);

}  // namespace lockstep::launcher
