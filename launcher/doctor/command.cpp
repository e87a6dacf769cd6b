#include <CLI/CLI.hpp>

#include <memory>
#include <string>

#include <lockstep/launcher/commands.h>
#include <lockstep/launcher/doctor/doctor.h>

namespace lockstep::launcher {

void add_doctor_command(CLI::App& app, Action& action) {
  const auto answer = std::make_shared<std::string>();
  CLI::App* command = app.add_subcommand(
      "doctor", "Check MPI, shared memory, GPUs, NCCL and the network, and say how to mend them");
  command->add_option("--patient", *answer)->group("");
  const CLI::Option* start_mpi = command->add_flag("--start-mpi")->group("");
  command->callback([answer, start_mpi, &action] {
    action = [answer, alone = start_mpi->count() > 0] {
      if (alone) return doctor::start_and_end_mpi();
      return answer->empty() ? doctor::examine() : doctor::act_as_patient(*answer);
    };
  });
}

}  // namespace lockstep::launcher
