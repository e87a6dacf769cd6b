// `lockstep status` asks each job's watchdog what its ranks are doing, and prints tables or JSON.

#include <CLI/CLI.hpp>
#include <fmt/format.h>
#include <nlohmann/json.hpp>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <iomanip>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include <lockstep/base/environment.h>
#include <lockstep/comm/control/heartbeat.h>
#include <lockstep/comm/control/registry.h>
#include <lockstep/launcher/commands.h>

namespace lockstep::launcher {
namespace {

namespace control = detail::control;

struct QueriedJob {
  std::string name;
  std::vector<std::string> addresses;
  std::filesystem::path secret_file;
  std::optional<control::JobStatus> status;
  std::string problem;  ///< Why there is no status.
};

using control::JobEntry;
using control::RankStatus;
using control::ReducerReport;
using Json = nlohmann::ordered_json;
using Row = std::array<std::string, 9>;

std::string describe_wait(const RankStatus& rank) {
  std::vector<std::string> parts;
  const ReducerReport* reducer = reducer_at_work(rank.report);
  if (reducer != nullptr && reducer->awaited_count > 0) {
    parts.push_back("gradients of " + name_parameters(*reducer));
  }
  if (!rank.waits_in.empty()) {
    parts.push_back(
        fmt::format("{} in {}, for {:.0f} s",
                    rank.waits_for.empty() ? "data" : control::name_ranks(rank.waits_for),
                    rank.waits_in, rank.waited_seconds));
  }
  return parts.empty() ? "-" : control::join_sentences(parts);
}

Row row_of(const RankStatus& rank) {
  const control::Heartbeat& report = rank.report;
  const ReducerReport* reducer = reducer_at_work(report);
  const std::string phase = phase_of(report);
  return {
      std::to_string(report.rank),
      report.host,
      std::to_string(report.pid),
      rank.state == "silent" ? fmt::format("silent for {:.0f} s", rank.silent_seconds) : rank.state,
      std::to_string(report.step),
      phase == "section" ? fmt::format("section '{}'", report.section) : phase,
      reducer != nullptr ? fmt::format("{}/{}", reducer->buckets_sent, reducer->buckets) : "-",
      fmt::format("{:.0f}%", 100 * report.waiting_share),
      describe_wait(rank)};
}

std::string align_columns(const std::vector<Row>& rows) {
  std::array<std::size_t, Row().size()> widths{};
  for (const Row& row : rows) {
    for (std::size_t column = 0; column + 1 < row.size(); ++column) {
      widths.at(column) = std::max(widths.at(column), row.at(column).size());
    }
  }
  std::string text;
  for (const Row& row : rows) {
    for (std::size_t column = 0; column < row.size(); ++column) {
      text += fmt::format("  {:<{}}", control::for_terminal(row.at(column)), widths.at(column));
    }
    text += '\n';
  }
  return text;
}

std::string table_of(const QueriedJob& job) {
  if (!job.status) return fmt::format("job {}: {}\n", job.name, job.problem);
  const control::JobStatus& status = *job.status;
  std::string text = fmt::format("job {}: {}, {} rank{}, up {:.0f} s, at {}\n", job.name,
                                 control::for_terminal(status.program), status.ranks.size(),
                                 status.ranks.size() == 1 ? "" : "s", status.seconds,
                                 fmt::join(job.addresses, " "));
  std::vector<Row> rows{
      {"RANK", "HOST", "PID", "STATE", "STEP", "PHASE", "BUCKETS", "WAITING", "WAITS FOR"}};
  for (const RankStatus& rank : status.ranks) rows.push_back(row_of(rank));
  text += align_columns(rows);
  if (!status.verdict.empty()) {
    text += fmt::format("  failing: {}\n", control::for_terminal(status.verdict));
  } else if (!status.holding_up.empty()) {
    text += fmt::format("  held up by {}\n", control::name_ranks(status.holding_up));
  } else if (status.slowest >= 0) {
    text += fmt::format("  slowest: rank {}\n", status.slowest);
  }
  return text;
}

Json text_or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

Json json_of(const RankStatus& rank) {
  const control::Heartbeat& report = rank.report;
  const ReducerReport* at_work = reducer_at_work(report);
  const ReducerReport reducer = at_work != nullptr ? *at_work : ReducerReport();
  return {{"rank", report.rank},
          {"host", report.host},
          {"pid", report.pid},
          {"state", rank.state},
          {"silent_seconds", rank.silent_seconds},
          {"step", report.step},
          {"phase", phase_of(report)},
          {"section", text_or_null(report.section)},
          {"last_collective", text_or_null(report.last_collective)},
          {"buckets", reducer.buckets},
          {"buckets_sent", reducer.buckets_sent},
          {"awaited_parameters", reducer.awaited_parameters},
          {"awaited_count", reducer.awaited_count},
          {"waits_for", rank.waits_for},
          {"waits_in", text_or_null(rank.waits_in)},
          {"waited_seconds", rank.waited_seconds},
          {"waiting_share", report.waiting_share}};
}

Json json_of(const QueriedJob& job) {
  const control::JobStatus status = job.status.value_or(control::JobStatus());
  Json ranks = Json::array();
  for (const RankStatus& rank : status.ranks) ranks.push_back(json_of(rank));
  return {{"id", job.name},
          {"addresses", job.addresses},
          {"secret_file", text_or_null(job.secret_file)},
          {"error", text_or_null(job.problem)},
          {"program", text_or_null(status.program)},
          {"seconds", status.seconds},
          {"slowest", status.slowest >= 0 ? Json(status.slowest) : Json()},
          {"held_up_by", status.holding_up},
          {"verdict", text_or_null(status.verdict)},
          {"ranks", ranks}};
}

std::string as_tables(const std::vector<QueriedJob>& jobs) {
  if (jobs.empty()) return "no job of yours is running on this machine\n";
  std::vector<std::string> tables;
  tables.reserve(jobs.size());
  for (const QueriedJob& job : jobs) tables.push_back(table_of(job));
  return fmt::format("{}", fmt::join(tables, "\n"));
}

std::string as_json(const std::vector<QueriedJob>& jobs) {
  Json all = Json::array();
  for (const QueriedJob& job : jobs) all.push_back(json_of(job));
  return Json{{"jobs", all}}.dump(-1, ' ', false, Json::error_handler_t::replace) + '\n';
}

struct StatusFlags {
  std::string address;
  std::string secret_file;
  bool json = false;
  bool watch = false;
  double interval = 2;
};

control::Secret read_job_secret(const std::string& path) {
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
    return control::Secret::from_hex(*text);
  });
}

QueriedJob query(const JobEntry& entry) {
  QueriedJob job{entry.job, entry.addresses, entry.file};
  try {
    job.status = control::ask_for_status(entry);
    job.name = control::job_name(job.status->job);
  } catch (const Error& error) {
    if (entry.job.empty()) throw;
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
    for (const JobEntry& entry : named.empty() ? control::list_jobs() : named) {
      jobs.push_back(query(entry));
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
