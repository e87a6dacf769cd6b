// The flags of `lockstep run`, which are torchrun's, and how they become Settings.

#include <CLI/CLI.hpp>
#include <fmt/core.h>
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <memory>
#include <optional>
#include <sstream>
#include <string>
#include <vector>

#include <lockstep/array/error.h>
#include <lockstep/base/environment.h>
#include <lockstep/base/fail.h>
#include <lockstep/base/launcher_environment.h>
#include <lockstep/base/limits.h>
#include <lockstep/comm/control/network.h>
#include <lockstep/launcher/commands.h>
#include <lockstep/launcher/run/job/launcher.h>
#include <lockstep/launcher/run/job/program.h>
#include <lockstep/launcher/run/job/stand_ins.h>
#include <lockstep/launcher/run/system/processes.h>
#include <lockstep/launcher/run/system/text_files.h>

namespace lockstep::launcher {
namespace {

/// The flags as they were typed. Those that need no interpreting go straight into `settings`.
struct RunFlags {
  Settings settings;
  std::string ranks = "1";
  std::string machines = "1";
  bool machines_were_chosen = false;  ///< By --nnodes or --standalone, or their variables.
  std::string endpoint;
  std::vector<std::string> rendezvous_options;
  std::string master_address;
  std::optional<int> master_port;
  ProgramKind program_kind = ProgramKind::by_name;
  std::optional<int> node_rank;
  bool standalone = false;
  std::string binding = "share";
  std::optional<std::string> log_folder;
  std::optional<std::string> stop_timeout;
};

using detail::fail;

constexpr int most_ranks = 1024;  // On one machine.
constexpr int most_machines = 1024;

template <class Number>
Number number_in(std::string_view flag, std::string_view text, Number least, Number most) {
  Number value{};
  const auto [end, problem] = std::from_chars(text.begin(), text.end(), value);
  const bool is_in_range = value >= least && value <= most;
  if (problem != std::errc() || end != text.end() || !is_in_range) {
    fail("{}: '{}' is not a number from {} to {}", flag, text, least, most);
  }
  return value;
}

Seconds seconds_in(std::string_view flag, std::string_view text) {
  return Seconds(number_in(flag, text, 0.0, 1e9));
}

int count_ranks(const std::string& text, const Program& program) {
  if (text == "gpu" || text == "auto") {
    if (const int gpus = count_gpus(program); gpus > 0) return gpus;
    if (text == "gpu") fail("--nproc-per-node gpu: this machine has no usable GPU");
  }
  if (text == "cpu" || text == "auto") return detail::allowed_cores();
  return number_in("--nproc-per-node", text, 1, most_ranks);
}

void read_machines(std::string_view text, Settings& settings) {
  const std::size_t colon = text.find(':');
  settings.min_machines = number_in("--nnodes", text.substr(0, colon), 1, most_machines);
  settings.max_machines = colon == std::string_view::npos
                              ? settings.min_machines
                              : number_in("--nnodes, after the colon", text.substr(colon + 1),
                                          settings.min_machines, most_machines);
}

Endpoint read_endpoint(const std::string& text) {
  Endpoint endpoint{text};
  if (const std::size_t colon = text.rfind(':'); colon != text.npos && !text.ends_with(']')) {
    endpoint = {text.substr(0, colon),
                number_in("the port of --rdzv-endpoint", text.substr(colon + 1), 0, 65535)};
  }
  if (endpoint.host.starts_with('[') && endpoint.host.ends_with(']')) {
    endpoint.host = endpoint.host.substr(1, endpoint.host.size() - 2);
  }
  if (endpoint.host.empty()) fail("--rdzv-endpoint: '{}' is not HOST:PORT", text);
  return endpoint;
}

std::optional<Endpoint> choose_endpoint(const RunFlags& flags, int max_machines) {
  if (flags.standalone && max_machines > 1) fail("--standalone is for one machine, not --nnodes");
  if (flags.standalone || (max_machines == 1 && flags.endpoint.empty())) return std::nullopt;
  if (flags.endpoint.empty() && flags.master_address.empty()) {
    fail("--nnodes {} needs --rdzv-endpoint HOST:PORT, the same on each machine", flags.machines);
  }
  Endpoint endpoint = flags.endpoint.empty()
                          ? Endpoint{flags.master_address, flags.master_port.value_or(29500)}
                          : read_endpoint(flags.endpoint);
  if (endpoint.port != 0) return endpoint;
  if (max_machines > 1) fail("--rdzv-endpoint: the other machines cannot find port 0");
  return std::nullopt;
}

void read_rendezvous_option(const std::string& option, Settings& settings) {
  const std::size_t equals = option.find('=');
  const std::string key = trimmed(option.substr(0, equals));
  const std::string value = equals == option.npos ? "" : trimmed(option.substr(equals + 1));
  const std::string flag = "--rdzv-conf " + key;
  if (key == "join_timeout" || key == "timeout") {
    settings.join_timeout = seconds_in(flag, value);
  } else if (key == "last_call_timeout") {
    settings.last_call_timeout = seconds_in(flag, value);
  } else if (key == "rejoin_timeout") {
    settings.rejoin_timeout = seconds_in(flag, value);
  } else if (key == "is_host") {
    const bool yes = value == "1" || value == "true" || value == "True";
    const bool no = value == "0" || value == "false" || value == "False";
    if (!yes && !no) fail("{}: '{}' is neither true nor false", flag, value);
    settings.coordinates = yes;
  } else {
    detail::warn(fmt::format(
        "{} is ignored; the keys are join_timeout, last_call_timeout, rejoin_timeout and is_host",
        flag));
  }
}

void check_interface(const std::string& name) {
  const std::vector<std::string> names = detail::control::interface_names();
  if (name.empty() || std::ranges::find(names, name) != names.end()) return;
  fail("--interface or LOCKSTEP_INTERFACE: this machine has no '{}' with an address, only {}", name,
       fmt::format("{}", fmt::join(names, ", ")));
}

/// A launcher that was itself started as one of several, and has not been told of the others, would
/// train alone while they do the same.
void check_inherited_place(int ranks) {
  const std::optional<std::string> sign = detail::sign_of_other_ranks();
  if (!sign) return;
  const bool describes_this_job =
      *sign == fmt::format("WORLD_SIZE={}", ranks) && !detail::environment_text("RANK");
  if (describes_this_job) return;
  const std::string message = fmt::format(
      "{} says that this launcher is one of several, but it has no --nnodes. Give --nnodes and "
      "--rdzv-endpoint to join the others, or --standalone to run a job of its own",
      *sign);
  // torchrun's variables always mean one job. The tasks of srun or mpirun may be a sweep.
  if (sign->starts_with("WORLD_SIZE=") || sign->starts_with("RANK=") || sign->starts_with("PET_")) {
    fail("{}", message);
  }
  detail::warn(message);
}

/// `words` are those that no flag took: the program and its arguments.
Settings interpret(const RunFlags& flags, std::vector<std::string> words) {
  Settings settings = flags.settings;
  const Program program = locate_program(std::move(words), flags.program_kind);
  settings.program = program.words;
  settings.is_python = program.is_python;
  settings.ranks = count_ranks(flags.ranks, program);
  settings.bind = flags.binding != "none";
  if (flags.stop_timeout) settings.stop_timeout = seconds_in("--stop-timeout", *flags.stop_timeout);
  if (const auto seconds = detail::environment_number("LOCKSTEP_HEARTBEAT_TIMEOUT")) {
    settings.heartbeat_timeout = Seconds(*seconds);
  }
  if (settings.heartbeat_timeout.count() > 0) settings.rejoin_timeout = settings.heartbeat_timeout;
  if (settings.interface.empty()) {
    settings.interface = detail::environment_text("LOCKSTEP_INTERFACE").value_or("");
  }
  check_interface(settings.interface);

  read_machines(flags.machines, settings);
  settings.endpoint = choose_endpoint(flags, settings.max_machines);
  if (!settings.endpoint) settings.master_port = flags.master_port;
  if (!flags.machines_were_chosen) check_inherited_place(settings.ranks);
  if (flags.node_rank) {
    settings.node_rank = *flags.node_rank;
    // Beside --rdzv-endpoint, a scheduler's numbers need not put 0 on that machine.
    if (flags.endpoint.empty()) settings.coordinates = *flags.node_rank == 0;
  }
  for (const std::string& list : flags.rendezvous_options) {
    std::istringstream options(list);
    for (std::string option; std::getline(options, option, ',');) {
      read_rendezvous_option(option, settings);
    }
  }

  if (flags.log_folder) {
    std::error_code problem;
    std::filesystem::create_directories(*flags.log_folder, problem);
    if (problem) fail("--log-dir: cannot make '{}': {}", *flags.log_folder, problem.message());
    settings.log_folder = *flags.log_folder;
  }
  return settings;
}

/// A subcommand whose first word that is no flag, and all after it, end up in remaining() as typed.
CLI::App& add_wrapping_command(CLI::App& app, const char* name, const char* description) {
  app.require_subcommand(0, 1);  // Or a program called `status` would be taken for ours.
  CLI::App& command = *app.add_subcommand(name, description)->prefix_command();
  // This option takes no word, but while it wants one CLI11 does not hand "--" back to the parent.
  command.validate_positionals()
      ->add_option("PROGRAM", "The program, and then its arguments")
      ->type_name("ARGS...")
      ->check([](const std::string& /*word*/) { return std::string("left for the program"); });
  return command;
}

/// torchrun takes each of its flags with underscores too.
std::string both_spellings(const std::string& name) {
  std::string other = name;
  std::replace(other.begin() + 2, other.end(), '-', '_');
  return fmt::format("{},{}", name, other);
}

void add_job_flags(CLI::App& run, RunFlags& flags) {
  Settings& settings = flags.settings;
  run.add_option("-n," + both_spellings("--nproc-per-node"), flags.ranks,
                 "Ranks on this machine: a number, cpu, gpu or auto")
      ->type_name("N");
  run.add_option(both_spellings("--max-restarts"), settings.max_restarts,
                 "How often to start again after the program fails")
      ->check(CLI::Range(0, 1'000'000'000).description(""));
  run.add_option(both_spellings("--log-dir"), flags.log_folder,
                 "Also append each rank's output to DIR/rank-N.log")
      ->type_name("DIR");
  run.add_flag_callback(
      "--no-labels", [&] { settings.labels = false; }, "Do not put [rank N] before each line");
  run.add_option("--bind-to", flags.binding, "Give each rank its share of the cores, or not")
      ->check(CLI::IsMember({"share", "none"}));
  run.add_option("--stop-timeout", flags.stop_timeout, "How long ranks may take to save and stop")
      ->type_name("SECONDS")
      ->default_str(fmt::format("{}", settings.stop_timeout.count()));
  run.add_flag("--standalone", flags.standalone, "Run on this machine alone, as by default");
}

void add_python_flags(CLI::App& run, RunFlags& flags) {
  run.option_defaults()->group("Python (a program that ends in .py needs no flag)");
  const auto add_kind = [&](const std::string& name, ProgramKind kind, const char* description) {
    run.add_flag_callback(name, [&flags, kind] { flags.program_kind = kind; }, description);
  };
  add_kind("-m,--module", ProgramKind::python_module, "The program is a module, as for python -m");
  add_kind(both_spellings("--run-path"), ProgramKind::python_script,
           "It is a script, whatever its name");
  add_kind(both_spellings("--no-python"), ProgramKind::executable,
           "It is an executable, whatever its name");
  run.add_option("--role", flags.settings.role, "The value of ROLE_NAME");
  run.add_option(both_spellings("--local-ranks-filter"), flags.settings.shown_local_ranks,
                 "Show only the output of these local ranks")
      ->type_name("N,...")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->take_all()
      ->default_str("");
}

void add_machine_flags(CLI::App& run, RunFlags& flags) {
  Settings& settings = flags.settings;
  run.option_defaults()->group("Several machines (set LOCKSTEP_TOKEN, and run this on each)");
  run.add_option("--nnodes", flags.machines, "How many machines")->type_name("MIN[:MAX]");
  run.add_option(both_spellings("--rdzv-endpoint"), flags.endpoint,
                 "Where they meet. That machine coordinates, and runs rank 0")
      ->type_name("HOST:PORT");
  run.add_option(both_spellings("--rdzv-id"), settings.job_name,
                 "The job's name. A machine with another is refused");
  run.add_option(both_spellings("--rdzv-conf"), flags.rendezvous_options,
                 "join_timeout, last_call_timeout, rejoin_timeout, is_host")
      ->type_name("KEY=VALUE,...")
      ->allow_extra_args(false)
      ->take_all()
      ->default_str("");
  run.add_option(both_spellings("--node-rank"), flags.node_rank,
                 "This machine's place in the order")
      ->check(CLI::Range(0, 1'000'000'000).description(""));
  run.add_option(both_spellings("--master-addr"), flags.master_address,
                 "With --master-port, in place of --rdzv-endpoint");
  run.add_option(both_spellings("--master-port"), flags.master_port)
      ->check(CLI::Range(1, 65535).description(""));
  run.add_option("--interface", settings.interface,
                 "The network interface. By default, the one that reaches the coordinator");
  run.add_flag("--allow-different-builds", settings.builds_may_differ,
               "On the coordinator: admit machines whose program or libraries differ");

  // These flags of torchrun are accepted and ignored, since they change nothing for the program.
  run.option_defaults()->group("");
  run.add_option(both_spellings("--rdzv-backend"))->check(CLI::IsMember({"c10d", "static"}));
  run.add_option(both_spellings("--monitor-interval"));
  run.add_option("-t,--tee");
  run.add_option("-r,--redirects");
  run.add_option(both_spellings("--start-method"));
  run.add_option(both_spellings("--local-addr"));
}

/// As in torchrun, the variable PET_<FLAG> stands for a flag that was not typed.
void take_default(CLI::App& run, const std::string& flag) {
  std::string variable = "PET_" + flag.substr(2);
  std::ranges::transform(variable, variable.begin(), [](unsigned char letter) {
    return static_cast<char>(letter == '-' ? '_' : std::toupper(letter));
  });
  CLI::Option& option = *run.get_option(flag);
  const std::optional<std::string> value = detail::environment_text(variable.c_str());
  if (!value || option.count() > 0) return;
  try {
    option.add_result(*value)->run_callback();
  } catch (const CLI::Error& error) {
    detail::fail("{}: {}", variable, error.what());
  }
}

void take_defaults_of_torchrun(CLI::App& run, RunFlags& flags) {
  for (const char* flag :
       {"--nproc-per-node", "--max-restarts", "--log-dir", "--role", "--local-ranks-filter"})
    take_default(run, flag);
  if (run.count("--nnodes") == 0) take_default(run, "--standalone");
  if (!flags.standalone) take_default(run, "--nnodes");
  flags.machines_were_chosen = flags.standalone || run.count("--nnodes") > 0;
  if (flags.machines == "1") return;  // One machine needs no rendezvous, and so no token.
  for (const char* flag : {"--rdzv-endpoint", "--rdzv-id", "--rdzv-conf", "--node-rank",
                           "--master-addr", "--master-port"}) {
    take_default(run, flag);
  }
}

int run_with(CLI::App& run, RunFlags& flags) {
  Settings settings;
  try {
    take_defaults_of_torchrun(run, flags);
    settings = interpret(flags, run.remaining());
  } catch (const Error& error) {
    fmt::print(stderr, "lockstep: run: {}\n", error.what());
    const auto* known = dynamic_cast<const CannotRun*>(&error);
    return known != nullptr ? known->code : exit_code::bad_usage;
  }
  return run_job(settings);
}

}  // namespace

void add_run_command(CLI::App& app, Action& action) {
  const auto flags = std::make_shared<RunFlags>();
  CLI::App& run = add_wrapping_command(app, "run", "Start a job, on one machine or several");
  run.option_defaults()->always_capture_default()->take_last();
  add_job_flags(run, *flags);
  add_python_flags(run, *flags);
  add_machine_flags(run, *flags);
  run.callback([&, flags] { action = [&run, flags] { return run_with(run, *flags); }; });

  app.add_subcommand(rank_command)->group("")->callback([&] { action = stand_in_for_rank; });
  CLI::App& shell = *add_wrapping_command(app, shell_command, "").group("");
  shell.callback([&] { action = [&shell] { return stand_in_for_ssh(shell.remaining()); }; });
}

}  // namespace lockstep::launcher
