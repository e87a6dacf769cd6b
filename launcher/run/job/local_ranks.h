#pragma once

#include <map>
#include <optional>

#include <lockstep/comm/control/procfs.h>
#include <lockstep/launcher/run/job/context.h>
#include <lockstep/launcher/run/job/mpi_launcher.h>
#include <lockstep/launcher/run/job/stand_ins.h>
#include <lockstep/launcher/run/system/output.h>

namespace lockstep::launcher {

/// This machine's part of one world: mpirun or its daemon, and the ranks below that.
class LocalRanks {
 public:
  using Reporter = std::function<void(const launch::Report&)>;

  /// On machine 0 this starts mpirun. The others wait to be given their daemon.
  LocalRanks(Context, const launch::World&, const Environment& user_environment, Reporter);
  LocalRanks(const LocalRanks&) = delete;
  /// Kills whatever still runs, and passes on the last of its output.
  ~LocalRanks();

  void start_daemon(const std::string& command);
  /// Asks the ranks that handle SIGUSR1 to save and stop. The others get `signal`, and unless one
  /// handles it, only a moment to end.
  void stop(int signal);
  /// Asks the ranks for an emergency save, and says whether it is time to kill them.
  bool are_ready_to_end();
  /// Reports the failures that the ranks have recorded since the last call.
  void report_failures();

  std::vector<int> descriptors() const;
  void tick();

 private:
  struct Rank {
    bool is_running() const { return process != 0 && !has_ended; }

    OutputForwarder output;
    OutputForwarder errors;
    pid_t process = 0;
    bool has_ended = false;
    launch::RankEnded::Request request = launch::RankEnded::NONE;
  };

  void add_rank(int number, bool is_shown);
  void start(Command, bool with_input);
  void read_messages();
  void end(launch::RankEnded);
  /// Reports the rank as ended. It is killed with the rest when the world closes.
  void give_up_on(int rank);
  bool have_all_ended() const;
  void reap();
  void enforce_deadlines();
  /// Until the ranks exist, no watchdog can notice that mpirun or its daemon is frozen.
  void watch_start();
  void report_machine_error(int code, const std::string& text);

  Context context_;
  Reporter report_;
  WorldFiles files_;
  std::unique_ptr<MpiLauncher> mpi_;
  bool runs_mpirun_;
  detail::Descriptor mailbox_;
  OutputForwarder mpi_errors_;
  std::map<int, Rank> ranks_;
  pid_t mpi_process_ = 0;
  std::optional<Seconds> start_deadline_;
  std::optional<Seconds> kill_deadline_;
  Seconds saving_deadline_{0};  ///< For ranks that handle the signal that asked them to end.
  std::optional<Seconds> closing_since_;
  bool has_trained_ = false;
  int stop_signal_ = 0;
  bool has_verdict_ = false;
  std::size_t failure_bytes_read_ = 0;
  std::map<pid_t, control::FreezeWatch> watched_at_start_;
  Seconds next_freeze_check_{0};
};

}  // namespace lockstep::launcher
