#include <CLI/CLI.hpp>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <fstream>
#include <iomanip>
#include <memory>
#include <thread>

#include <lockstep/base/environment.h>
#include <lockstep/comm/control/registry.h>
#include <lockstep/comm/watchdog/status.h>
#include <lockstep/launcher/commands.h>
#include <lockstep/launcher/status/views.h>

namespace lockstep::launcher {
namespace {

using detail::watchdog::JobEntry;

struct StatusFlags {
  std::string address;
  std::string secret_file;
  bool json = false;
  bool watch = false;
  double interval = 2;
};

detail::Secret read_job_secret(const std::string& path) {
  constexpr const char* variable = "LOCKSTEP_STATUS_SECRET";
  std::optional<std::string> text = detail::environment_text(variable);
  if (!text && path.empty()) {
    detail::fail("status: an address needs the job's secret, in {} or --secret-file", variable);
  }
  return detail::naming_file(path.empty() ? variable : path, [&] {
    if (!path.empty()) {
      std::ifstream file(path);
      if (!file) detail::fail_with_errno("read");
      file >> std::setw(256) >> text.emplace();
    }
    return detail::Secret::from_hex(*text);
  });
}

QueriedJob look_at(const JobEntry& listing) {
  QueriedJob job{listing.job, listing.addresses, listing.file};
  try {
    job.status = detail::watchdog::ask_for_status(listing.addresses, listing.secret);
    job.name = detail::watchdog::job_name(job.status->job);
  } catch (const Error& error) {
    if (listing.job.empty()) throw;
    job.problem = error.what();
  }
  return job;
}

int show_status(const StatusFlags& flags) {
  std::vector<JobEntry> named;
  if (!flags.address.empty()) {
    named.push_back({"", read_job_secret(flags.secret_file), {flags.address}, flags.secret_file});
  }
  while (true) {
    std::vector<QueriedJob> jobs;
    for (const JobEntry& listing : named.empty() ? detail::watchdog::list_jobs() : named) {
      jobs.push_back(look_at(listing));
    }
    if (flags.watch && !flags.json)
      std::fputs(isatty(STDOUT_FILENO) != 0 ? "\033[H\033[J" : "\n", stdout);
    std::fputs((flags.json ? as_json(jobs) : as_tables(jobs)).c_str(), stdout);
    if (std::fflush(stdout) != 0) detail::fail_with_errno("write the status");
    if (!flags.watch) {
      return std::ranges::all_of(jobs, [](const QueriedJob& job) { return job.problem.empty(); })
                 ? 0
                 : 1;
    }
    std::this_thread::sleep_for(std::chrono::duration<double>(flags.interval));
  }
}

}  // namespace

void add_status_command(CLI::App& app, Action& action) {
  const auto flags = std::make_shared<StatusFlags>();
  CLI::App* command = app.add_subcommand("status", "Show what each rank of your jobs is doing");
  CLI::Option* address = command->add_option(
      "address", flags->address, "HOST:PORT of one job. Without it, all of yours on this machine");
  command
      ->add_option("--secret-file", flags->secret_file,
                   "Starts with that job's secret. Otherwise LOCKSTEP_STATUS_SECRET holds it")
      ->needs(address);
  command->add_flag("--json", flags->json, "Print one line of JSON");
  CLI::Option* watch = command->add_flag("--watch", flags->watch, "Go on until interrupted");
  command->add_option("--interval", flags->interval, "Seconds between two looks")
      ->check(CLI::Range(0.1, 86400.0))
      ->capture_default_str()
      ->needs(watch);
  command->callback([&action, flags] { action = [flags] { return show_status(*flags); }; });
}

}  // namespace lockstep::launcher
