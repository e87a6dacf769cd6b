#include <lockstep/launcher/commands.h>

namespace lockstep::launcher {

void add_run_command(CLI::App& /*app*/, Action& /*action*/) {}

}  // namespace lockstep::launcher
