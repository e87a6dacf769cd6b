#include <CLI/CLI.hpp>
#include <fmt/core.h>

#include <algorithm>
#include <cctype>
#include <memory>

#include <lockstep/base/environment.h>
#include <lockstep/base/fail.h>
#include <lockstep/launcher/commands.h>
#include <lockstep/launcher/run/flags.h>
#include <lockstep/launcher/run/job/launcher.h>
#include <lockstep/launcher/run/job/stand_ins.h>

namespace lockstep::launcher {
namespace {

/// A subcommand whose first word that is no flag, and all after it, end up in remaining() as typed.
CLI::App& add_wrapping_command(CLI::App& app, const char* name, const char* description) {
  app.require_subcommand(0, 1);  // Or a program called `status` would be taken for ours.
  CLI::App& command = *app.add_subcommand(name, description)->prefix_command();
  // This takes no word, but while it wants one CLI11 does not hand "--" back to the parent.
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

  // torchrun needs these to be told what is always so here.
  run.option_defaults()->group("");
  run.add_option(both_spellings("--rdzv-backend"))->check(CLI::IsMember({"c10d", "static"}));
  run.add_option(both_spellings("--monitor-interval"));
  run.add_option("--tee");
  run.add_flag(both_spellings("--no-python"));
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
  for (const char* flag : {"--nproc-per-node", "--max-restarts", "--log-dir"})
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
  add_machine_flags(run, *flags);
  run.callback([&, flags] { action = [&run, flags] { return run_with(run, *flags); }; });

  app.add_subcommand(rank_command)->group("")->callback([&] { action = stand_in_for_rank; });
  CLI::App& shell = *add_wrapping_command(app, shell_command, "").group("");
  shell.callback([&] { action = [&shell] { return stand_in_for_ssh(shell.remaining()); }; });
}

}  // namespace lockstep::launcher
