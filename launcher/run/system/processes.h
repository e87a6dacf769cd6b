// Starting, finding and ending the processes below this one.
#pragma once

#include <sys/types.h>

#include <filesystem>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

namespace lockstep::launcher {

using Environment = std::map<std::string, std::string>;

Environment current_environment();
/// These two convert between a map and words of the form NAME=VALUE.
std::vector<std::string> to_assignments(const Environment&);
void assign(Environment&, const std::string& assignment);

struct Command {
  std::vector<std::string> words;  ///< The path of the program, and then its arguments.
  Environment environment;
  std::vector<int> blocked_signals;
};

/// Starts a child with default signal handlers. `descriptors` maps the child's numbers to ours.
pid_t spawn(Command, const std::map<int, int>& descriptors = {});
/// Runs the command to its end, and returns its standard output.
std::string output_of(Command, const std::filesystem::path& scratch_file);

/// Searches PATH as a shell would. A name with a slash need only exist.
std::optional<std::filesystem::path> find_program(const std::string& name);
std::filesystem::path own_program();

/// What a shell would put in $?, for a status from waitpid().
int exit_code_of(int status);
/// As in "SIGKILL".
std::string signal_name(int number);

/// Parents come before their children. Those in `spared` are left out, with all below them.
std::vector<pid_t> descendants_of(pid_t, const std::set<pid_t>& spared = {});
bool has_handler(pid_t, int signal);

/// Makes this process a subreaper: orphans below it become its children, so none can slip away.
void adopt_orphans();
/// Kills and reaps all descendants, whatever their process group or session.
void kill_descendants(const std::set<pid_t>& spared = {});

}  // namespace lockstep::launcher
