#include <fmt/format.h>
#include <sched.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>

#include <algorithm>
#include <cctype>
#include <csignal>
#include <cstdlib>
#include <map>
#include <numeric>
#include <system_error>
#include <thread>

#include <lockstep/base/environment.h>
#include <lockstep/base/launcher_environment.h>
#include <lockstep/base/limits.h>
#include <lockstep/launcher/run/job/open_mpi.h>
#include <lockstep/launcher/run/job/stand_ins.h>
#include <lockstep/launcher/run/system/processes.h>
#include <lockstep/launcher/run/system/text_files.h>

namespace lockstep::launcher {
namespace {

/// `attach` is bind or connect.
template <class Attach>
detail::Descriptor mailbox_socket(const std::filesystem::path& folder, int flags, Attach attach) {
  sockaddr_un address{.sun_family = AF_UNIX};
  (folder / "mailbox").string().copy(address.sun_path, sizeof address.sun_path - 1);
  detail::Descriptor mailbox(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | flags, 0));
  if (attach(mailbox.number(), reinterpret_cast<sockaddr*>(&address), sizeof address) != 0) {
    detail::naming_file(address.sun_path, [] { detail::fail_with_errno("use the socket"); });
  }
  return mailbox;
}

/// The processors of each core, in order of socket and core.
std::vector<std::vector<int>> allowed_processors_by_core() {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return {};
  std::map<std::pair<int, int>, std::vector<int>> places;
  for (int processor = 0; processor < CPU_SETSIZE; ++processor) {
    if (!CPU_ISSET(processor, &allowed)) continue;
    const auto first_number = [&](const char* file, int otherwise) {
      const std::string text =
          read_text(fmt::format("/sys/devices/system/cpu/cpu{}/topology/{}", processor, file));
      return text.empty() ? otherwise : std::stoi(text);
    };
    const int socket = first_number("physical_package_id", 0);
    places[{socket, first_number("thread_siblings_list", processor)}].push_back(processor);
  }
  std::vector<std::vector<int>> cores;
  cores.reserve(places.size());
  for (auto& [place, processors] : places) cores.push_back(std::move(processors));
  return cores;
}

/// Cuts the processors that this process may use into one run for each rank, keeping those of a
/// socket and of a core together. Empty if there are more ranks than processors.
std::vector<std::vector<int>> share_out_processors(int ranks) {
  std::vector<std::vector<int>> pieces = allowed_processors_by_core();
  if (std::ssize(pieces) < ranks) {
    for (const std::vector<int>& core : std::exchange(pieces, {})) {
      for (const int processor : core) pieces.push_back({processor});
    }
  }
  if (std::ssize(pieces) < ranks) return {};
  std::vector<std::vector<int>> shares(static_cast<std::size_t>(ranks));
  for (std::size_t index = 0; index < pieces.size(); ++index) {
    std::vector<int>& share = shares[index * shares.size() / pieces.size()];
    share.insert(share.end(), pieces[index].begin(), pieces[index].end());
  }
  return shares;
}

/// Sets the CPU affinity of this process, which its children inherit.
void bind_to(const std::vector<int>& processors) {
  cpu_set_t chosen;
  CPU_ZERO(&chosen);
  for (const int processor : processors) CPU_SET(processor, &chosen);
  sched_setaffinity(0, sizeof chosen, &chosen);  // Where that is denied, the rank runs unbound.
}

/// Whether the variable may not reach a rank through mpirun, which overwrites some with the values
/// of its own machine. A shell also drops those with odd names.
bool may_be_lost_on_the_way(const std::string& name) {
  const auto is_odd = [](unsigned char letter) {
    return std::isalnum(letter) == 0 && letter != '_';
  };
  return name.starts_with("OMPI_MCA_") || name.starts_with("LOCKSTEP_") || name == "PWD" ||
         std::ranges::any_of(name, is_odd);
}

Environment shared_variables(const launch::World& world, const Scratch& scratch,
                             const MpiLauncher& mpi, const Environment& user_environment) {
  Environment variables = mpi.rank_variables();
  const Environment for_daemons = mpi.daemon_variables();
  for (const auto& [name, value] : user_environment) {
    if (for_daemons.contains(name) || may_be_lost_on_the_way(name)) variables[name] = value;
  }
  variables.erase("PMIX_HOSTNAME");
  variables["WORLD_SIZE"] = std::to_string(first_rank(world, world.ranks_size()));
  variables["LOCAL_WORLD_SIZE"] = std::to_string(world.ranks(world.machine()));
  variables["GROUP_RANK"] = std::to_string(world.machine());
  variables["GROUP_WORLD_SIZE"] = std::to_string(world.ranks_size());
  variables["LOCKSTEP_RESTART_COUNT"] = std::to_string(world.restarts());
  variables["LOCKSTEP_RESTARTS_LEFT"] = std::to_string(world.restarts_left());
  variables["LOCKSTEP_VERDICT_FILE"] = WorldFiles{scratch.world_folder()}.verdict();
  variables["LOCKSTEP_FAILURE_FILE"] = WorldFiles{scratch.world_folder()}.failures();
  variables["LOCKSTEP_JOB_FOLDER"] = scratch.folder();
  variables["LOCKSTEP_SEGMENT_PREFIX"] = scratch.segment_prefix();
  return variables;
}

/// What torchrun sets beyond the ranks and sizes.
Environment variables_of_torchrun(const Settings& settings, const launch::World& world,
                                  const Environment& user_environment) {
  Environment variables{
      {"MASTER_ADDR", world.master_address()},
      {"MASTER_PORT", std::to_string(world.master_port())},
      {"ROLE_NAME", settings.role},
      {"ROLE_WORLD_SIZE", std::to_string(first_rank(world, world.ranks_size()))},
      {"TORCHELASTIC_MAX_RESTARTS", std::to_string(settings.max_restarts)},
      {"TORCHELASTIC_RESTART_COUNT", std::to_string(world.restarts())},
      {"TORCHELASTIC_RUN_ID", settings.job_name.empty() ? "none" : settings.job_name},
      {"TORCHELASTIC_USE_AGENT_STORE", "False"}};
  // Other programs may have a use of their own for these names.
  if (!settings.is_python) {
    std::erase_if(variables,
                  [&](const auto& entry) { return user_environment.contains(entry.first); });
  }
  return variables;
}

WorldFiles files_from_agent() {
  const auto folder = detail::environment_text(WorldFiles::variable);
  if (!folder) detail::fail("only `lockstep run` starts this subcommand");
  return {*folder};
}

Command command_from_spec(const launch::LaunchSpec& spec, const launch::LaunchSpec::Rank& rank) {
  Command command{{spec.words().begin(), spec.words().end()}, current_environment()};
  for (const std::string& name : spec.unset()) command.environment.erase(name);
  for (const std::string& variable : spec.variables()) assign(command.environment, variable);
  for (const std::string& variable : rank.variables()) assign(command.environment, variable);
  return command;
}

pid_t spawn_as_a_shell_would(Command command) {
  try {
    return spawn(command);
  } catch (const std::system_error& error) {
    const bool is_script = error.code().value() == ENOEXEC &&
                           read_text(command.words.front()).find('\0') == std::string::npos;
    if (!is_script) throw;
  }
  command.words.insert(command.words.begin(), "/bin/sh");
  return spawn(std::move(command));
}

/// Signals to the whole job are for the rank, and the stand-in has to outlive it.
sigset_t block_requests_to_stop() {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int number : {SIGTERM, SIGINT, SIGHUP, SIGUSR1}) sigaddset(&signals, number);
  sigprocmask(SIG_BLOCK, &signals, nullptr);
  return signals;
}

/// Whether mpirun has signalled this process, as after MPI_Abort. The rank is then not the cause.
bool mpirun_is_ending_the_job(const sigset_t& blocked) {
  const timespec no_wait{};
  for (siginfo_t signal{}; sigtimedwait(&blocked, &signal, &no_wait) > 0;) {
    if (signal.si_pid == getppid()) return true;
  }
  return false;
}

void run_rank(const WorldFiles& files, const launch::LaunchSpec& spec, launch::RankEnded& ending) {
  const launch::LaunchSpec::Rank& rank = spec.ranks().at(ending.rank());
  std::filesystem::current_path(spec.directory());
  if (!rank.processors().empty()) bind_to({rank.processors().begin(), rank.processors().end()});
  ending.set_process(spawn_as_a_shell_would(command_from_spec(spec, rank)));

  launch::StandInMessage message;
  message.mutable_started()->set_rank(ending.rank());
  message.mutable_started()->set_process(ending.process());
  files.send(message);

  int status = 0;
  while (waitpid(ending.process(), &status, 0) < 0 && errno == EINTR) continue;
  ending.set_code(exit_code_of(status));
  if (WIFSIGNALED(status)) ending.set_signal(WTERMSIG(status));
}

}  // namespace

int first_rank(const launch::World& world, int machine) {
  return std::reduce(world.ranks().begin(), world.ranks().begin() + machine);
}

detail::Descriptor WorldFiles::open_mailbox() const {
  return mailbox_socket(folder, SOCK_NONBLOCK, ::bind);
}

void WorldFiles::send(const launch::StandInMessage& message) const {
  detail::write_all(mailbox_socket(folder, 0, ::connect), message.SerializeAsString());
}

std::optional<launch::StandInMessage> take_message(const detail::Descriptor& mailbox) {
  const std::string bytes = read_some(mailbox);
  launch::StandInMessage message;
  if (bytes.empty() || !message.ParseFromString(bytes)) return std::nullopt;
  return message;
}

launch::LaunchSpec make_launch_spec(const Settings& settings, const launch::World& world,
                                    const Scratch& scratch, const MpiLauncher& mpi,
                                    const Environment& user_environment) {
  launch::LaunchSpec spec;
  spec.mutable_words()->Add(settings.program.begin(), settings.program.end());
  spec.set_directory(std::filesystem::current_path());
  for (const char* name : {"TMPDIR", "PWD", WorldFiles::variable}) spec.add_unset(name);
  if (first_rank(world, world.ranks_size()) == 1) {
    // These variables count launchers, and would make a lone rank think that it had lost its peers.
    for (const detail::LauncherVariables& outer : detail::known_launchers()) {
      if (outer.starts_mpi) continue;  // Those never reach mpirun.
      spec.add_unset(outer.rank);
      spec.add_unset(outer.size);
    }
  }

  Environment variables = shared_variables(world, scratch, mpi, user_environment);
  variables.merge(variables_of_torchrun(settings, world, user_environment));
  const int fair_share = std::max(1, detail::allowed_cores() / settings.ranks);
  const auto threads = detail::environment_text("OMP_NUM_THREADS");
  if (!threads) variables["OMP_NUM_THREADS"] = std::to_string(fair_share);
  for (const std::string& variable : to_assignments(variables)) spec.add_variables(variable);

  // A user who wants more threads than a rank's share would not want them on that share alone.
  const bool threads_fit = !threads || std::strtol(threads->c_str(), nullptr, 10) <= fair_share;
  const bool bind = settings.bind && threads_fit && !mpi.user_chose_binding();
  const auto shares = share_out_processors(settings.ranks);
  for (int local = 0; local < settings.ranks; ++local) {
    const int number = first_rank(world, world.machine()) + local;
    launch::LaunchSpec::Rank& rank = (*spec.mutable_ranks())[number];
    rank.add_variables(fmt::format("RANK={}", number));
    rank.add_variables(fmt::format("ROLE_RANK={}", number));
    rank.add_variables(fmt::format("LOCAL_RANK={}", local));
    if (bind && !shares.empty()) {
      rank.mutable_processors()->Add(shares[local].begin(), shares[local].end());
    }
  }
  return spec;
}

int stand_in_for_rank() {
  const sigset_t blocked = block_requests_to_stop();
  const WorldFiles files = files_from_agent();
  const int rank = detail::launcher_rank().value_or(-1);
  launch::LaunchSpec spec;
  if (!spec.ParseFromString(read_text(files.spec())) || spec.ranks().count(rank) == 0) {
    detail::fail("mpirun has put rank {} on the wrong machine; unset its mapping options", rank);
  }
  for (const int stream : {STDOUT_FILENO, STDERR_FILENO}) {
    dup2(open_file(files.output(rank, stream), O_WRONLY).number(), stream);
  }

  launch::StandInMessage message;
  launch::RankEnded& ending = *message.mutable_ended();
  ending.set_rank(rank);
  try {
    run_rank(files, spec, ending);
  } catch (const std::system_error& error) {
    fmt::print(stderr, "{}\n", error.what());
    ending.set_code(exit_code::not_runnable);
  }
  if (mpirun_is_ending_the_job(blocked)) return ending.code();
  files.send(message);
  // On any other code mpirun would kill the rest at once, while they save or print their errors.
  while (ending.code() != 0) pause();
  // mpirun objects to a rank that never started MPI only if another has started it by then.
  std::this_thread::sleep_for(std::chrono::seconds(3));
  return 0;
}

int stand_in_for_ssh(const std::vector<std::string>& words) {
  const WorldFiles files = files_from_agent();
  if (words.size() < 2) detail::fail("{} needs a host and a command", shell_command);
  launch::StandInMessage message;
  message.mutable_daemon()->set_machine(machine_of_alias(words.front()));
  message.mutable_daemon()->set_command(
      fmt::format("{}", fmt::join(words.begin() + 1, words.end(), " ")));
  files.send(message);
  return 0;
}

}  // namespace lockstep::launcher
