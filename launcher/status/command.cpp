#include <lockstep/launcher/commands.h>

namespace lockstep::launcher {

void add_status_command(CLI::App& /*app*/, Action& /*action*/) {}

}  // namespace lockstep::launcher
