// The subcommands of `lockstep`. Each adds its flags, and a callback that sets `action`.
#pragma once

#include <functional>

namespace CLI {
class App;
}  // namespace CLI

namespace lockstep::launcher {

/// What the command line asked for. It returns the exit code; what it throws is printed.
using Action = std::function<int()>;

void add_doctor_command(CLI::App&, Action& action);
void add_run_command(CLI::App&, Action& action);
void add_status_command(CLI::App&, Action& action);
void add_bench_command(CLI::App&, Action& action);

}  // namespace lockstep::launcher
