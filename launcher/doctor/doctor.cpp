#include <fmt/core.h>

#include <array>
#include <cstdio>

#include <lockstep/array/version.h>
#include <lockstep/launcher/doctor/doctor.h>

namespace lockstep::launcher::doctor {

int examine() {
  constexpr std::array labels{"ok", "warning", "PROBLEM"};
  fmt::print("Lockstep {}\n", version());
  bool is_healthy = true;
  for (const auto check : {check_mpi, check_shared_memory, check_gpus, check_network}) {
    for (const auto& [health, subject, fact, cure] : check()) {
      fmt::print("{:9}{:15}{}\n", labels.at(static_cast<std::size_t>(health)), subject, fact);
      if (!cure.empty()) fmt::print("{:24}{}\n", "", cure);
      is_healthy = is_healthy && health != Health::problem;
    }
    std::fflush(stdout);
  }
  return is_healthy ? 0 : 1;
}

}  // namespace lockstep::launcher::doctor
