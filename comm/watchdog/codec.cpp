#include <nlohmann/json.hpp>

#include <lockstep/comm/watchdog/codec.h>

namespace lockstep::detail::watchdog {

// The `lockstep` of a later version may read these, so a field that is added must be optional.
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(ProgressStamp, process, collectives)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(GroupReport, id, entered, finished)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(WaitReport, group, sequence, serial, call, seconds, blocks)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(ReducerReport, phase, synchronisations, buckets, buckets_sent,
                                   awaited_parameters, awaited_count)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Failure, rank, kind, text)

// The fields that every version has. nlohmann_json 3.10 has no macro for optional ones.
#define LOCKSTEP_EACH_REPORT_FIELD(action)                                                        \
  NLOHMANN_JSON_EXPAND(                                                                           \
      NLOHMANN_JSON_PASTE(action, job, rank, number, urgent, host, pid, now, stage, ending, step, \
                          section, last_collective, waiting_share, groups, waits, reducers,       \
                          waits_in_another_job, is_stuck, missed, missed_in, verdict))

inline void to_json(nlohmann::json& nlohmann_json_j, const Heartbeat& nlohmann_json_t) {
  LOCKSTEP_EACH_REPORT_FIELD(NLOHMANN_JSON_TO)
  NLOHMANN_JSON_TO(frozen_launcher)
}

inline void from_json(const nlohmann::json& nlohmann_json_j, Heartbeat& nlohmann_json_t) {
  LOCKSTEP_EACH_REPORT_FIELD(NLOHMANN_JSON_FROM)
  nlohmann_json_t.frozen_launcher = nlohmann_json_j.value("frozen_launcher", "");
}

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(HeartbeatReply, answers, verdict, dismissed)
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
template std::string encode(const HeartbeatReply&);
template std::string encode(const JobStatus&);
template std::string encode(const Failure&);
template std::optional<Failure> decode(const std::string&);
template std::optional<Heartbeat> decode(const std::string&);
template std::optional<HeartbeatReply> decode(const std::string&);
template std::optional<JobStatus> decode(const std::string&);

}  // namespace lockstep::detail::watchdog
