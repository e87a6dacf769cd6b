#include <fcntl.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <sstream>
#include <system_error>

#include <lockstep/base/environment.h>
#include <lockstep/base/file.h>
#include <lockstep/base/polling.h>
#include <lockstep/base/scoped.h>
#include <lockstep/comm/control/procfs.h>
#include <lockstep/launcher/run/system/processes.h>
#include <lockstep/launcher/run/system/text_files.h>

namespace lockstep::launcher {
namespace {

std::vector<char*> pointers_to(std::vector<std::string>& words) {
  std::vector<char*> pointers(words.size() + 1, nullptr);
  for (std::size_t index = 0; index < words.size(); ++index) pointers[index] = words[index].data();
  return pointers;
}

}  // namespace

Environment current_environment() {
  Environment environment;
  for (char** entry = environ; *entry != nullptr; ++entry) assign(environment, *entry);
  return environment;
}

std::vector<std::string> to_assignments(const Environment& environment) {
  std::vector<std::string> assignments;
  assignments.reserve(environment.size());
  for (const auto& [name, value] : environment) {
    assignments.push_back(fmt::format("{}={}", name, value));
  }
  return assignments;
}

void assign(Environment& environment, const std::string& assignment) {
  if (const std::size_t equals = assignment.find('='); equals != std::string::npos) {
    environment[assignment.substr(0, equals)] = assignment.substr(equals + 1);
  }
}

pid_t spawn(Command command, const std::map<int, int>& descriptors) {
  posix_spawn_file_actions_t actions;
  posix_spawnattr_t attributes;
  posix_spawn_file_actions_init(&actions);
  posix_spawnattr_init(&attributes);
  const detail::OnExit release([&] {
    posix_spawn_file_actions_destroy(&actions);
    posix_spawnattr_destroy(&attributes);
  });
  for (const auto& [theirs, ours] : descriptors) {
    posix_spawn_file_actions_adddup2(&actions, ours, theirs);
  }
  sigset_t signals;
  sigemptyset(&signals);
  for (const int number : command.blocked_signals) sigaddset(&signals, number);
  posix_spawnattr_setsigmask(&attributes, &signals);
  sigfillset(&signals);
  posix_spawnattr_setsigdefault(&attributes, &signals);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);

  std::vector<std::string> assignments = to_assignments(command.environment);
  pid_t child = 0;
  const int error = posix_spawn(&child, command.words.front().c_str(), &actions, &attributes,
                                pointers_to(command.words).data(), pointers_to(assignments).data());
  if (error != 0) {
    throw std::system_error(error, std::generic_category(), "cannot run " + command.words.front());
  }
  return child;
}

std::string output_of(Command command, const std::filesystem::path& scratch_file) {
  const detail::Descriptor file = open_file(scratch_file, O_WRONLY | O_CREAT | O_TRUNC);
  waitpid(spawn(std::move(command), {{STDOUT_FILENO, file.number()}}), nullptr, 0);
  return read_text(scratch_file);
}

std::optional<std::filesystem::path> find_program(const std::string& name) {
  std::error_code ignored;
  if (name.find('/') != std::string::npos) {
    if (!std::filesystem::exists(name, ignored)) return std::nullopt;
    return name;
  }
  std::istringstream folders(detail::environment_text("PATH").value_or("/usr/bin:/bin"));
  for (std::string folder; std::getline(folders, folder, ':');) {
    auto path = std::filesystem::path(folder.empty() ? "." : folder) / name;
    if (std::filesystem::is_regular_file(path, ignored) && access(path.c_str(), X_OK) == 0) {
      return path;
    }
  }
  return std::nullopt;
}

std::filesystem::path own_program() { return std::filesystem::read_symlink("/proc/self/exe"); }

int exit_code_of(int status) {
  return WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
}

std::string signal_name(int number) {
  const std::map<int, std::string> names{
      {SIGABRT, "SIGABRT"}, {SIGBUS, "SIGBUS"},   {SIGFPE, "SIGFPE"},   {SIGHUP, "SIGHUP"},
      {SIGILL, "SIGILL"},   {SIGINT, "SIGINT"},   {SIGKILL, "SIGKILL"}, {SIGPIPE, "SIGPIPE"},
      {SIGQUIT, "SIGQUIT"}, {SIGSEGV, "SIGSEGV"}, {SIGTERM, "SIGTERM"}, {SIGUSR1, "SIGUSR1"}};
  return names.contains(number) ? names.at(number) : fmt::format("signal {}", number);
}

std::vector<pid_t> descendants_of(pid_t root, const std::set<pid_t>& spared) {
  auto processes = detail::control::processes_by_parent();
  std::vector<pid_t> found;
  const auto add_children = [&](pid_t parent) {
    while (auto child = processes.extract(parent)) {
      if (!spared.contains(child.mapped())) found.push_back(child.mapped());
    }
  };
  add_children(root);
  for (std::size_t next = 0; next < found.size();) add_children(found[next++]);
  return found;
}

bool has_handler(pid_t process, int signal) {
  constexpr std::string_view label = "\nSigCgt:";
  const std::string status = read_text(fmt::format("/proc/{}/status", process));
  const std::size_t start = status.find(label);
  if (start == std::string::npos) return false;
  const auto caught = std::stoull(status.substr(start + label.size()), nullptr, 16);
  return (caught >> (signal - 1) & 1) != 0;
}

void adopt_orphans() {
  // With the /proc of another PID namespace, the numbers in it would name other processes here.
  std::error_code ignored;
  if (std::filesystem::read_symlink("/proc/self", ignored) != std::to_string(getpid())) {
    detail::fail("run: /proc does not show this process; mount it for this PID namespace");
  }
  prctl(PR_SET_CHILD_SUBREAPER, 1);
}

void kill_descendants(const std::set<pid_t>& spared) {
  // A process that is stuck in a driver or a file system never goes, but never runs again either.
  constexpr detail::Seconds patience{10};
  detail::poll_for(patience, [&] {
    const std::vector<pid_t> left = descendants_of(getpid(), spared);
    for (const pid_t process : left) kill(process, SIGKILL);
    if (!left.empty()) std::this_thread::sleep_for(std::chrono::milliseconds(5));
    for (const pid_t process : left) waitpid(process, nullptr, WNOHANG);
    return left.empty();
  });
}

}  // namespace lockstep::launcher
