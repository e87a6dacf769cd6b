#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <algorithm>

#include <lockstep/comm/control/heartbeat.h>

namespace lockstep::detail::control {
namespace {

std::string abridge(std::vector<std::string> items, std::size_t total, std::size_t most,
                    std::string_view separator) {
  items.resize(std::min(items.size(), most));
  const std::string shown = fmt::format("{}", fmt::join(items, separator));
  return total > items.size() ? fmt::format("{} and {} more", shown, total - items.size()) : shown;
}

void put_verdict(nlohmann::json& json, const Failure& verdict) {
  json["verdict"] = verdict.text;
  if (verdict.text.empty()) return;
  json["verdict_rank"] = verdict.rank;
  json["verdict_kind"] = verdict.kind;
}

Failure get_verdict(const nlohmann::json& json) {
  return {json.value("verdict_rank", Failure::no_rank),
          json.value("verdict_kind", Failure::Kind::error), json.at("verdict").get<std::string>()};
}

}  // namespace

// `lockstep status` may be of another version than the job, so a new field must be optional.
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(ProgressStamp, process, collectives)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(GroupReport, id, entered, finished)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(WaitReport, group, sequence, serial, call, seconds, blocks)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(ReducerReport, phase, synchronisations, buckets, buckets_sent,
                                   awaited_parameters, awaited_count)

// The fields that every version has. nlohmann_json 3.10 has no macro for optional ones.
#define LOCKSTEP_EACH_REPORT_FIELD(action)                                                    \
  NLOHMANN_JSON_EXPAND(NLOHMANN_JSON_PASTE(action, job, rank, number, urgent, host, pid, now, \
                                           stage, ending, step, section, last_collective,     \
                                           waiting_share, groups, waits, reducers,            \
                                           waits_in_another_job, is_stuck, missed, missed_in))

inline void to_json(nlohmann::json& nlohmann_json_j, const Heartbeat& nlohmann_json_t) {
  LOCKSTEP_EACH_REPORT_FIELD(NLOHMANN_JSON_TO)
  NLOHMANN_JSON_TO(frozen_launcher)
  put_verdict(nlohmann_json_j, nlohmann_json_t.verdict);
}

inline void from_json(const nlohmann::json& nlohmann_json_j, Heartbeat& nlohmann_json_t) {
  LOCKSTEP_EACH_REPORT_FIELD(NLOHMANN_JSON_FROM)
  nlohmann_json_t.frozen_launcher = nlohmann_json_j.value("frozen_launcher", "");
  nlohmann_json_t.verdict = get_verdict(nlohmann_json_j);
}

inline void to_json(nlohmann::json& json, const HeartbeatReply& reply) {
  json = {{"answers", reply.answers}, {"dismissed", reply.dismissed}};
  put_verdict(json, reply.verdict);
}

inline void from_json(const nlohmann::json& json, HeartbeatReply& reply) {
  reply = {json.at("answers").get<std::uint64_t>(), get_verdict(json),
           json.at("dismissed").get<bool>()};
}

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(HeartbeatBatch, job, relay, number, heartbeats, hung_up)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RankStatus, report, state, silent_seconds, waits_for, waits_in,
                                   waited_seconds)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(JobStatus, job, program, seconds, ranks, holding_up, slowest,
                                   verdict)

template <class Message>
std::string encode(const Message& message) {
  return nlohmann::json(message).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

template <class Message>
std::optional<Message> decode(const std::string& text) {
  try {
    return nlohmann::json::parse(text).get<Message>();
  } catch (const nlohmann::json::exception&) {
    return std::nullopt;
  }
}

template std::string encode(const Heartbeat&);
template std::string encode(const HeartbeatBatch&);
template std::string encode(const HeartbeatReply&);
template std::string encode(const JobStatus&);
template std::optional<Heartbeat> decode(const std::string&);
template std::optional<HeartbeatBatch> decode(const std::string&);
template std::optional<HeartbeatReply> decode(const std::string&);
template std::optional<JobStatus> decode(const std::string&);

const ReducerReport* reducer_at_work(const Heartbeat& report) {
  for (const ReducerReport& reducer : report.reducers) {
    if (reducer.phase != "idle") return &reducer;
  }
  return report.reducers.empty() ? nullptr : &report.reducers.front();
}

std::string phase_of(const Heartbeat& report) {
  if (report.stage != Stage::running) return "ended";
  if (!report.section.empty()) return "section";
  const ReducerReport* reducer = reducer_at_work(report);
  if (reducer != nullptr && reducer->phase != "idle") return reducer->phase;
  return std::ranges::any_of(report.waits, &WaitReport::blocks) ? "collective" : "computing";
}

std::string name_parameters(const ReducerReport& reducer) {
  std::vector<std::string> names;
  names.reserve(reducer.awaited_parameters.size());
  for (const std::string& name : reducer.awaited_parameters) names.push_back("'" + name + "'");
  return abridge(names, reducer.awaited_count, 4, ", ");
}

std::string whereabouts_of(const Heartbeat& report) {
  std::string text = fmt::format("host {}, pid {}, step {}", report.host, report.pid, report.step);
  if (!report.section.empty()) text += fmt::format(", in section '{}'", report.section);
  const ReducerReport* reducer = reducer_at_work(report);
  if (reducer != nullptr && reducer->phase == "backward") {
    text += ", in backward";
    if (reducer->awaited_count > 0)
      text += " with no gradient yet for " + name_parameters(*reducer);
  }
  text += report.last_collective.empty() ? ", no collective yet"
                                         : ", last collective " + report.last_collective;
  return for_terminal(text);
}

std::string name_ranks(const std::vector<int>& ranks) {
  std::vector<std::string> names;
  names.reserve(ranks.size());
  for (const int rank : ranks) names.push_back(fmt::format("rank {}", rank));
  return abridge(names, names.size(), 8, ", ");
}

std::string join_sentences(const std::vector<std::string>& sentences) {
  return abridge(sentences, sentences.size(), 4, "; ");
}

std::string for_terminal(std::string text) {
  std::ranges::replace_if(
      text, [](unsigned char byte) { return byte < 0x20 || byte == 0x7f; }, '?');
  return text;
}

}  // namespace lockstep::detail::control
