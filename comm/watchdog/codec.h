// Messages travel as JSON. Protobuf would clash with the copy that LibTorch brings into a process.
#pragma once

#include <optional>
#include <string>

#include <lockstep/comm/control/failure.h>
#include <lockstep/comm/control/heartbeat.h>

namespace lockstep::detail::watchdog {

// For Heartbeat, HeartbeatReply, JobStatus and Failure.
template <class Message>
std::string encode(const Message&);
/// Nothing if the text is malformed.
template <class Message>
std::optional<Message> decode(const std::string& text);

}  // namespace lockstep::detail::watchdog
