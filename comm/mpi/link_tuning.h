// Chooses the size of messages and the time between polls by measuring the network. Short messages
// and long sleeps suit TCP on Ethernet, and would leave most of a fast fabric idle.
#pragma once

#include <cstddef>
#include <functional>

#include <lockstep/comm/core/link.h>

namespace lockstep::detail {

class MpiLink;
class NodeGroup;

/// The seconds that an all-reduce of `bytes` takes in messages of `message_bytes`.
using LinkTrial = std::function<double(std::size_t bytes, std::size_t message_bytes)>;

/// A slow link gets only short trials.
LinkTuning choose_tuning(const LinkTrial&);

/// A step of a collective, which tunes the link.
void measure_and_tune(MpiLink&, const NodeGroup&);

}  // namespace lockstep::detail
