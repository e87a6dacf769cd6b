#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <ranges>

#include <lockstep/base/limits.h>
#include <lockstep/comm/control/failure.h>
#include <lockstep/launcher/run/job/local_ranks.h>
#include <lockstep/launcher/run/system/processes.h>
#include <lockstep/launcher/run/system/text_files.h>

namespace lockstep::launcher {
namespace {

/// A rank may be a script, with the program that trains somewhere below it.
std::vector<pid_t> processes_of(pid_t rank) {
  std::vector<pid_t> processes = descendants_of(rank);
  processes.insert(processes.begin(), rank);
  return processes;
}

/// With an EXIT trap, bash handles every fatal signal, only to run the trap and die of it.
bool acts_on(pid_t process, int signal) {
  std::error_code ignored;
  const auto program = std::filesystem::read_symlink(fmt::format("/proc/{}/exe", process), ignored);
  const bool handles_all = program.filename() == "bash" && has_handler(process, SIGXCPU);
  return has_handler(process, signal) && !handles_all;
}

/// The rank's processes that handle the signal.
std::vector<pid_t> handlers_of(pid_t rank, int signal) {
  std::vector<pid_t> handlers = processes_of(rank);
  std::erase_if(handlers, [&](pid_t process) { return !acts_on(process, signal); });
  return handlers;
}

constexpr Seconds time_to_start{60};
constexpr Seconds time_to_end{2};
/// A frozen rank never begins its emergency save.
constexpr Seconds time_to_begin_saving{5};
constexpr Seconds between_freeze_checks{0.5};
constexpr std::size_t longest_report = 1 << 13;

WorldFiles fresh_files(const Scratch& scratch) {
  scratch.renew_world();
  const WorldFiles files{scratch.world_folder()};
  std::filesystem::create_symlink(own_program(), files.launcher());
  return files;
}

}  // namespace

LocalRanks::LocalRanks(Context context, const launch::World& world,
                       const Environment& user_environment, Reporter report)
    : context_(context),
      report_(std::move(report)),
      files_(fresh_files(context.scratch)),
      mpi_(make_mpi_launcher(world, context.scratch, user_environment)),
      runs_mpirun_(world.machine() == 0),
      mailbox_(files_.open_mailbox()),
      mpi_errors_(files_.mpi_errors(), context.console, {STDERR_FILENO, "[mpirun] "}),
      start_deadline_(context.loop.now() + time_to_start) {
  // mpirun, which inherits the limit, has as many pipes for each rank as this process.
  detail::allow_descriptors(std::uint64_t{8} * context.settings.ranks);
  const launch::LaunchSpec spec =
      make_launch_spec(context.settings, world, context.scratch, *mpi_, user_environment);
  detail::write_all(open_file(files_.spec(), O_WRONLY | O_CREAT), spec.SerializeAsString());
  const int first = first_rank(world, world.machine());
  const std::vector<int>& shown = context.settings.shown_local_ranks;
  for (int local = 0; local < context.settings.ranks; ++local) {
    add_rank(first + local, shown.empty() || std::ranges::count(shown, local) > 0);
  }
  // Rank 0 gets the launcher's input, but must not take a terminal from the shell.
  if (runs_mpirun_) start(mpi_->mpirun(), /*with_input=*/isatty(STDIN_FILENO) == 0);
}

LocalRanks::~LocalRanks() {
  kill_descendants();
  for (auto& [number, rank] : ranks_) {
    rank.output.drain();
    rank.errors.drain();
  }
}

void LocalRanks::add_rank(int number, bool is_shown) {
  const Settings& settings = context_.settings;
  const auto forwarder = [&](int stream) {
    OutputForwarder::Options options{
        .stream = stream, .as_terminal = stream == STDOUT_FILENO, .is_shown = is_shown};
    if (settings.labels) options.label = fmt::format("[rank {}] ", number);
    if (settings.log_folder)
      options.log = *settings.log_folder / fmt::format("rank-{}.log", number);
    return OutputForwarder(files_.output(number, stream), context_.console, options);
  };
  ranks_.emplace(number, Rank{forwarder(STDOUT_FILENO), forwarder(STDERR_FILENO)});
}

void LocalRanks::start_daemon(const std::string& command) {
  start(mpi_->daemon(command), /*with_input=*/false);
}

void LocalRanks::start(Command command, bool with_input) {
  const detail::Descriptor nothing = open_file("/dev/null", O_RDONLY);
  const detail::Descriptor errors = open_file(files_.mpi_errors(), O_WRONLY);
  // It keeps our standard output, by which a rank tells whether it may draw a progress bar.
  std::map<int, int> descriptors{{STDERR_FILENO, errors.number()}};
  if (!with_input) descriptors[STDIN_FILENO] = nothing.number();
  mpi_process_ = spawn(std::move(command), descriptors);
}

void LocalRanks::stop(int signal) {
  if (std::exchange(stop_signal_, signal) != 0) return;
  read_messages();
  // All ranks are examined before any is signalled, since one that stops may soon end them all.
  std::vector<std::pair<pid_t, int>> signals;
  bool may_be_saving = false;
  for (auto& [number, rank] : ranks_) {
    rank.request = launch::RankEnded::TO_END;
    if (!rank.is_running()) continue;
    const std::vector<pid_t> savers = handlers_of(rank.process, SIGUSR1);
    for (const pid_t process : savers) signals.emplace_back(process, SIGUSR1);
    if (!savers.empty()) {
      rank.request = launch::RankEnded::TO_SAVE;
      continue;
    }
    may_be_saving = may_be_saving || !handlers_of(rank.process, signal).empty();
    // The death of a DataLoader's worker would raise an error in a script that is saving.
    const bool spares_children = context_.settings.is_python && acts_on(rank.process, signal);
    for (const pid_t process :
         spares_children ? std::vector{rank.process} : processes_of(rank.process)) {
      signals.emplace_back(process, signal);
    }
  }
  const Seconds limit = context_.settings.stop_timeout;
  if (may_be_saving) {
    saving_deadline_ = limit.count() > 0 ? context_.loop.now() + limit : Seconds::max();
  } else {
    kill_deadline_ = context_.loop.now() + time_to_end;
  }
  for (const auto& [process, number] : signals) kill(process, number);
  for (const auto& [number, rank] : ranks_) {
    if (rank.process == 0) give_up_on(number);
  }
}

bool LocalRanks::are_ready_to_end() {
  const control::JobFolder job = context_.scratch.job_folder();
  if (!closing_since_) {
    closing_since_ = context_.loop.now();
    control::touch(job.closing());
  }
  if (context_.loop.now() < saving_deadline_ && !have_all_ended()) return false;
  const Seconds waited = context_.loop.now() - *closing_since_;
  const Seconds limit = context_.settings.stop_timeout;
  if (!control::is_locked(job.holding()) || std::filesystem::exists(job.saved())) return true;
  return control::is_locked(job.saving()) ? limit.count() > 0 && waited > limit
                                          : waited > time_to_begin_saving;
}

std::vector<int> LocalRanks::descriptors() const {
  std::vector<int> descriptors{mailbox_.number()};
  if (context_.console.is_behind()) return descriptors;
  if (!have_all_ended()) descriptors.push_back(mpi_errors_.descriptor());
  for (const auto& [number, rank] : ranks_) {
    descriptors.insert(descriptors.end(), {rank.output.descriptor(), rank.errors.descriptor()});
  }
  return descriptors;
}

void LocalRanks::tick() {
  if (!has_trained_ && std::filesystem::exists(context_.scratch.job_folder().trained())) {
    has_trained_ = true;
    launch::Report report;
    report.mutable_trained();
    report_(report);
  }
  read_messages();
  if (!context_.console.is_behind()) {
    for (auto& [number, rank] : ranks_) {
      rank.output.forward();
      rank.errors.forward();
    }
    // Once the ranks are done, all that Open MPI has to say is that its daemons are being killed.
    if (!have_all_ended()) mpi_errors_.forward();
  }
  reap();
  enforce_deadlines();
}

void LocalRanks::read_messages() {
  while (const auto message = take_message(mailbox_)) {
    if (message->has_started())
      ranks_.at(message->started().rank()).process = message->started().process();
    if (message->has_ended()) end(message->ended());
    if (message->has_daemon()) {
      launch::Report report;
      *report.mutable_daemon() = message->daemon();
      report_(report);
    }
  }
}

void LocalRanks::end(launch::RankEnded ending) {
  Rank& rank = ranks_.at(ending.rank());
  if (std::exchange(rank.has_ended, true)) return;
  rank.output.drain();
  rank.errors.drain();
  report_failures();
  ending.set_request(rank.request);
  ending.set_last_error(rank.errors.last_line());
  launch::Report report;
  *report.mutable_rank_ended() = std::move(ending);
  report_(report);
}

void LocalRanks::give_up_on(int rank) {
  launch::RankEnded ending;
  ending.set_rank(rank);
  ending.set_code(exit_code::after_signal(stop_signal_));
  end(ending);
}

bool LocalRanks::have_all_ended() const {
  return std::ranges::all_of(ranks_ | std::views::values, &Rank::has_ended);
}

void LocalRanks::reap() {
  int status = 0;
  for (pid_t child = 0; (child = waitpid(-1, &status, WNOHANG)) > 0;) {
    // A daemon may move to the background, and its first process then ends with 0.
    if (child != mpi_process_ || (!runs_mpirun_ && status == 0)) continue;
    read_messages();
    const int code = exit_code_of(status);
    if (code == 0 && have_all_ended()) continue;
    mpi_errors_.drain();
    report_machine_error(std::max(code, exit_code::failure),
                         fmt::format("{} ended with code {}; the lines marked [mpirun] may say why",
                                     runs_mpirun_ ? "mpirun" : "Open MPI's daemon", code));
  }
}

void LocalRanks::enforce_deadlines() {
  const auto has_passed = [&](std::optional<Seconds>& deadline) {
    return deadline && context_.loop.now() > *deadline && std::exchange(deadline, std::nullopt);
  };
  if (has_passed(kill_deadline_)) {
    for (const auto& [number, rank] : ranks_) {
      if (rank.request == launch::RankEnded::TO_END) give_up_on(number);
    }
  }
  const auto is_unstarted = [](const auto& entry) { return entry.second.process == 0; };
  if (std::ranges::none_of(ranks_, is_unstarted)) return;
  watch_start();
  if (has_passed(start_deadline_)) {
    report_machine_error(
        exit_code::failure,
        fmt::format("Open MPI has not started the ranks in {} s. The machines must reach "
                    "each other on all TCP ports; try another --interface",
                    time_to_start.count()));
  }
}

void LocalRanks::watch_start() {
  const Seconds now = context_.loop.now();
  const Seconds limit = context_.settings.heartbeat_timeout;
  if (mpi_process_ == 0 || limit.count() == 0 || now < next_freeze_check_) return;
  next_freeze_check_ = now + between_freeze_checks;
  // A shell may stand between this process and the daemon.
  for (const pid_t process : descendants_of(getpid())) {
    auto& watched = watched_at_start_.try_emplace(process, process).first->second;
    const std::string sentence = watched.describe_if_frozen(now, limit);
    if (sentence.empty()) continue;
    next_freeze_check_ = Seconds::max();
    return report_machine_error(exit_code::failure,
                                sentence + ". LOCKSTEP_HEARTBEAT_TIMEOUT sets the limit");
  }
}

void LocalRanks::report_failures() {
  // The verdict is read first, since the library writes it after the matching record.
  const std::string verdict = trimmed(read_text(files_.verdict()).substr(0, longest_report));
  const std::string lines = read_text(files_.failures());
  for (std::size_t end = 0; (end = lines.find('\n', failure_bytes_read_)) != lines.npos;) {
    const std::size_t start = std::exchange(failure_bytes_read_, end + 1);
    const auto failure = control::parse_failure_record(lines.substr(start, end - start));
    if (!failure) continue;
    launch::Report report;
    report.mutable_failure()->set_rank(failure->rank);
    report.mutable_failure()->set_kind(static_cast<int>(failure->kind));
    report.mutable_failure()->set_text(trimmed(failure->text.substr(0, longest_report)));
    report_(report);
  }
  launch::Report report;
  report.set_verdict(verdict);
  if (!report.verdict().empty() && !std::exchange(has_verdict_, true)) report_(report);
}

void LocalRanks::report_machine_error(int code, const std::string& text) {
  launch::Report report;
  report.mutable_machine_error()->set_code(code);
  report.mutable_machine_error()->set_text(text);
  report_(report);
}

}  // namespace lockstep::launcher
