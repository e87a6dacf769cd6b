#include <CLI/CLI.hpp>
#include <fmt/core.h>

#include <array>
#include <cstdio>
#include <memory>
#include <string>

#include <lockstep/array/version.h>
#include <lockstep/comm/mpi/world.h>
#include <lockstep/launcher/commands.h>
#include <lockstep/launcher/doctor/doctor.h>

namespace lockstep::launcher {
namespace doctor {
namespace {

/// Prints all findings, and returns 1 if any is a problem.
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

}  // namespace
}  // namespace doctor

void add_doctor_command(CLI::App& app, Action& action) {
  const auto answer = std::make_shared<std::string>();
  CLI::App* command = app.add_subcommand(
      "doctor", "Check MPI, shared memory, GPUs, NCCL and the network, and say how to mend them");
  // The two hidden flags are for the processes that check_mpi() starts.
  command->add_option("--patient", *answer)->group("");
  const CLI::Option* start_mpi = command->add_flag("--start-mpi")->group("");
  command->callback([answer, start_mpi, &action] {
    action = [answer, alone = start_mpi->count() > 0] {
      if (alone) return detail::start_and_end_mpi();
      return answer->empty() ? doctor::examine() : doctor::run_trial_rank(*answer);
    };
  });
}

}  // namespace lockstep::launcher
