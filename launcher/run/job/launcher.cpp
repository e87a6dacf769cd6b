#include <dlfcn.h>
#include <poll.h>

#include <csignal>
#include <cstdlib>
#include <random>

#include <lockstep/array/version.h>
#include <lockstep/base/environment.h>
#include <lockstep/base/launcher_environment.h>
#include <lockstep/comm/control/network.h>
#include <lockstep/comm/mpi/world.h>
#include <lockstep/launcher/run/job/agent.h>
#include <lockstep/launcher/run/job/coordinator.h>
#include <lockstep/launcher/run/job/launcher.h>
#include <lockstep/launcher/run/job/open_mpi.h>
#include <lockstep/launcher/run/job/rendezvous.h>
#include <lockstep/launcher/run/system/guard.h>
#include <lockstep/launcher/run/system/text_files.h>

namespace lockstep::launcher {
namespace {

constexpr Seconds between_ticks{0.1};
/// A tick that takes over twice this long is a pause of this process, and is held against no peer.
constexpr Seconds clock_period{0.25};

/// Tells builds apart. Scripts count as equal, since each machine may have its own.
std::string fingerprint_of(const std::filesystem::path& path) {
  const detail::Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  std::string part = read_some(file);
  if (!part.starts_with("\177ELF")) return "a script";
  std::uint32_t sum = 0;
  std::size_t bytes = 0;
  for (; !part.empty(); part = read_some(file)) {
    sum = detail::crc32_of(part, sum);
    bytes += part.size();
  }
  return fmt::format("{} bytes with CRC {:08x}", bytes, sum);
}

std::filesystem::path own_library() {
  Dl_info found{};
  return dladdr(version(), &found) != 0 ? found.dli_fname : own_program();
}

/// What this machine tells the coordinator of itself.
launch::Join introduce(const Settings& settings, const Scratch& scratch) {
  launch::Join join;
  join.set_protocol(launch::VERSION);
  join.set_host(control::host_name());
  std::random_device source;
  join.set_id(std::uniform_int_distribution<std::uint64_t>()(source));
  join.set_ranks(settings.ranks);
  join.set_node_rank(settings.node_rank);
  if (!settings.endpoint) return join;

  auto& terms = *join.mutable_terms();
  terms["--rdzv-id"] = settings.job_name;
  terms["--nnodes"] = fmt::format("{}:{}", settings.min_machines, settings.max_machines);
  terms["version of Lockstep"] = version();
  auto& builds = *join.mutable_builds();
  builds["Open MPI"] = open_mpi_version(scratch);
  builds["launcher"] = fingerprint_of(own_program());
  builds["library"] = fingerprint_of(own_library());
  builds["program"] = fingerprint_of(settings.program.front());
  return join;
}

/// One machine's launcher: the event loop, and the parts that it drives.
class Launcher {
 public:
  Launcher(const Settings& settings, const Scratch& scratch, const detail::Descriptor& signals)
      : context_{settings, scratch, loop_, console_}, signals_(signals) {}

  int run(const std::optional<control::Secret>& secret) {
    int code = exit_code::failure;
    try {
      introduction_ = introduce(context_.settings, context_.scratch);
      agent_.emplace(context_);
      if (secret) {
        rendezvous_.emplace(context_, *secret, *agent_, introduction_);
      } else {
        coordinate();
      }
      while (!agent_->exit_code() && !guard_is_dead_) tick();
      code = agent_->exit_code().value_or(code);
    } catch (const std::exception& error) {
      console_.say(error.what());
    }
    if (rendezvous_ && agent_->exit_code()) rendezvous_->wait_for_hang_ups();
    rendezvous_.reset();
    coordinator_.reset();
    agent_.reset();
    while (!console_.is_flushed() && !guard_is_dead_) take_signal(/*wait_ms=*/1);
    return code;
  }

 private:
  void tick() {
    std::vector<int> descriptors = agent_->descriptors();
    descriptors.push_back(signals_.number());
    loop_.run_once(between_ticks, descriptors);
    if (const int signal = take_signal(/*wait_ms=*/0); signal != 0) agent_->leave(signal);
    if (console_.is_broken()) agent_->leave(SIGPIPE);
    agent_->tick();
    if (coordinator_) coordinator_->tick();
    if (agent_->exit_code() || !rendezvous_) return;
    if (!agent_->is_idle()) return rendezvous_->canvass();
    // This machine's agent leaves its own coordinator only when that has yielded to another.
    rendezvous_->stop_admitting();
    coordinator_.reset();
    if (rendezvous_->search() == Rendezvous::Result::hosts) {
      coordinate();
      rendezvous_->admit_to(*coordinator_);
    }
  }

  int take_signal(int wait_ms) {
    pollfd pending{.fd = signals_.number(), .events = POLLIN};
    if (poll(&pending, 1, wait_ms) <= 0) return 0;
    const std::string byte = read_some(signals_);
    guard_is_dead_ = byte.empty();
    return guard_is_dead_ ? 0 : byte.front();
  }

  /// This machine's agent reaches the coordinator through the loop alone.
  void coordinate() {
    coordinator_.emplace(context_);
    const Connection<launch::Order> to_agent{[this](const launch::Order& order) {
      loop_.post([this, order] { agent_->receive(order); });
    }};
    const Connection<launch::Report> to_coordinator{[this, to_agent](const launch::Report& report) {
      if (report.has_join()) return coordinator_->join(own_agent, to_agent, report.join());
      loop_.post([this, report] {
        if (coordinator_) coordinator_->receive(own_agent, report);
      });
    }};
    agent_->join(to_coordinator, control::loopback_address, introduction_);
  }

  control::EventLoop loop_{clock_period};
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
  if (settings.endpoint && !detail::is_open_mpi()) {
    fmt::print(stderr,
               "lockstep: run: a job on several machines needs Open MPI, but this Lockstep was "
               "built with {}. Start the job with that MPI's mpiexec, or with srun\n",
               detail::mpi_library_version());
    return exit_code::bad_usage;
  }
  find_mpirun();  // Says now, not after the machines have met, that there is none.
  const Scratch scratch;
  return run_guarded(scratch, [&](const detail::Descriptor& signals) {
    std::optional<control::Secret> secret;
    if (settings.endpoint) secret = control::Secret::from_passphrase(*token);
    return Launcher(settings, scratch, signals).run(secret);
  });
}

}  // namespace lockstep::launcher
