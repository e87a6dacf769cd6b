#include <poll.h>

#include <csignal>
#include <cstdlib>

#include <lockstep/base/environment.h>
#include <lockstep/base/launcher_environment.h>
#include <lockstep/comm/control/network.h>
#include <lockstep/launcher/run/job/agent.h>
#include <lockstep/launcher/run/job/coordinator.h>
#include <lockstep/launcher/run/job/introduction.h>
#include <lockstep/launcher/run/job/launcher.h>
#include <lockstep/launcher/run/job/rendezvous.h>
#include <lockstep/launcher/run/system/guard.h>
#include <lockstep/launcher/run/system/text_files.h>

namespace lockstep::launcher {
namespace {

/// All of one machine's launcher.
class Launcher {
 public:
  Launcher(const Settings& settings, const Scratch& scratch, const detail::Descriptor& signals)
      : context_{settings, scratch, loop_, console_}, signals_(signals) {}

  int run(const std::optional<detail::Secret>& secret) {
    int code = exit_code::failure;
    try {
      introduction_ = introduce(context_.settings, context_.scratch);
      agent_.emplace(context_);
      if (secret) {
        rendezvous_.emplace(context_, *secret);
      } else {
        coordinate();
      }
      while (!agent_->exit_code() && !guard_is_dead_) turn();
      code = agent_->exit_code().value_or(code);
    } catch (const std::exception& error) {
      console_.say(error.what());
    }
    if (rendezvous_) rendezvous_->close(/*gently=*/agent_->exit_code().has_value());
    agent_.reset();
    while (!console_.is_flushed() && !guard_is_dead_) take_signal(/*wait_ms=*/1);
    return code;
  }

 private:
  void turn() {
    std::vector<int> descriptors = agent_->descriptors();
    descriptors.push_back(signals_.number());
    loop_.turn(descriptors);
    if (const int signal = take_signal(/*wait_ms=*/0); signal != 0) agent_->leave(signal);
    if (console_.is_broken()) agent_->leave(SIGPIPE);
    agent_->tick();
    if (coordinator_) coordinator_->tick();
    if (!agent_->is_attending() && !agent_->exit_code()) meet();
  }

  int take_signal(int wait_ms) {
    pollfd pending{.fd = signals_.number(), .events = POLLIN};
    if (poll(&pending, 1, wait_ms) <= 0) return 0;
    const std::string byte = read_some(signals_);
    guard_is_dead_ = byte.empty();
    return guard_is_dead_ ? 0 : byte.front();
  }

  void meet() {
    const std::optional<Rendezvous::Role> role = rendezvous_->search();
    if (!role) return;
    if (role->coordinates) {
      coordinate();
      rendezvous_->admit_to(*coordinator_);
    } else {
      agent_->attend(rendezvous_->call(*agent_), role->address, introduction_);
    }
  }

  /// This machine's agent reaches the coordinator through the loop alone.
  void coordinate() {
    coordinator_.emplace(context_);
    const Connection<launch::Order> to_agent{[this](const launch::Order& order) {
      loop_.post([this, order] { agent_->receive(order); });
    }};
    const Connection<launch::Report> to_coordinator{[this, to_agent](const launch::Report& report) {
      if (report.has_join()) return coordinator_->join(own_agent, to_agent, report.join());
      loop_.post([this, report] { coordinator_->receive(own_agent, report); });
    }};
    agent_->attend(to_coordinator, loopback_address, introduction_);
  }

  EventLoop loop_;
  Console console_;
  Context context_;
  const detail::Descriptor& signals_;
  bool guard_is_dead_ = false;
  launch::Join introduction_;
  std::optional<Agent> agent_;
  std::optional<Coordinator> coordinator_;
  std::optional<Rendezvous> rendezvous_;
};

}  // namespace

int run_job(const Settings& settings) {
  const std::optional<std::string> token = detail::environment_text("LOCKSTEP_TOKEN");
  unsetenv("LOCKSTEP_TOKEN");  // mpirun sends variables in the clear, and no rank needs it.
  unsetenv(detail::rank_claim_variable);  // This job's ranks are new, whoever has started it.
  if (settings.endpoint && !token) {
    fmt::print(stderr,
               "lockstep: run: LOCKSTEP_TOKEN is not set. A job on several machines needs the same "
               "secret on each; make one with: openssl rand -hex 32\n");
    return exit_code::bad_usage;
  }
  find_mpirun();  // Says now, not after the machines have met, that there is none.
  const Scratch scratch;
  return run_guarded(scratch, [&](const detail::Descriptor& signals) {
    std::optional<detail::Secret> secret;
    if (settings.endpoint) secret = detail::Secret::from_passphrase(*token);
    return Launcher(settings, scratch, signals).run(secret);
  });
}

}  // namespace lockstep::launcher
