#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>

#include <lockstep/comm/watchdog/wording.h>
#include <lockstep/launcher/status/views.h>

namespace lockstep::launcher {
namespace {

namespace watchdog = detail::watchdog;
using watchdog::RankStatus;
using watchdog::ReducerReport;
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
                    rank.waits_for.empty() ? "data" : watchdog::name_ranks(rank.waits_for),
                    rank.waits_in, rank.waited_seconds));
  }
  return parts.empty() ? "-" : watchdog::join_sentences(parts);
}

Row row_of(const RankStatus& rank) {
  const watchdog::Heartbeat& report = rank.report;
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
      text += fmt::format("  {:<{}}", watchdog::for_terminal(row.at(column)), widths.at(column));
    }
    text += '\n';
  }
  return text;
}

std::string table_of(const QueriedJob& job) {
  if (!job.status) return fmt::format("job {}: {}\n", job.name, job.problem);
  const watchdog::JobStatus& status = *job.status;
  std::string text = fmt::format("job {}: {}, {} rank{}, up {:.0f} s, at {}\n", job.name,
                                 watchdog::for_terminal(status.program), status.ranks.size(),
                                 status.ranks.size() == 1 ? "" : "s", status.seconds,
                                 fmt::join(job.addresses, " "));
  std::vector<Row> rows{
      {"RANK", "HOST", "PID", "STATE", "STEP", "PHASE", "BUCKETS", "WAITING", "WAITS FOR"}};
  for (const RankStatus& rank : status.ranks) rows.push_back(row_of(rank));
  text += align_columns(rows);
  if (!status.verdict.empty()) {
    text += fmt::format("  failing: {}\n", watchdog::for_terminal(status.verdict));
  } else if (!status.holding_up.empty()) {
    text += fmt::format("  held up by {}\n", watchdog::name_ranks(status.holding_up));
  } else if (status.slowest >= 0) {
    text += fmt::format("  slowest: rank {}\n", status.slowest);
  }
  return text;
}

Json text_or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

Json json_of(const RankStatus& rank) {
  const watchdog::Heartbeat& report = rank.report;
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
  const watchdog::JobStatus status = job.status.value_or(watchdog::JobStatus());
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

}  // namespace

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

}  // namespace lockstep::launcher
