#pragma once

#include <launch.pb.h>

#include <functional>

#include <lockstep/comm/control/event_loop.h>
#include <lockstep/launcher/run/job/launcher.h>
#include <lockstep/launcher/run/system/output.h>
#include <lockstep/launcher/run/system/scratch.h>

namespace lockstep::launcher {

namespace control = detail::control;

/// What the parts of one launcher share.
struct Context {
  const Settings& settings;
  const Scratch& scratch;
  control::EventLoop& loop;
  Console& console;
};

/// One end of the connection between an agent and the coordinator. Neither call waits for the peer.
template <class Message>
struct Connection {
  std::function<void(const Message&)> send;
  std::function<void()> hang_up = [] {};
};

}  // namespace lockstep::launcher
