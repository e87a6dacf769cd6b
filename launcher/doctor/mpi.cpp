#include <sys/wait.h>

#include <csignal>
#include <sstream>

#include <lockstep/base/fail.h>
#include <lockstep/base/file.h>
#include <lockstep/base/polling.h>
#include <lockstep/base/scoped.h>
#include <lockstep/comm/group.h>
#include <lockstep/comm/mpi/world.h>
#include <lockstep/launcher/doctor/doctor.h>
#include <lockstep/launcher/run/job/mpi_launcher.h>
#include <lockstep/launcher/run/system/processes.h>
#include <lockstep/launcher/run/system/scratch.h>
#include <lockstep/launcher/run/system/text_files.h>

namespace lockstep::launcher::doctor {
namespace {

constexpr int trial_ranks = 2;
constexpr detail::Seconds longest_trial{60};
constexpr std::string_view has_threads = "enough for gradients to travel during backward";

std::string first_line(const std::string& text) { return text.substr(0, text.find('\n')); }

Finding check_mpirun(const std::filesystem::path& mpirun, const Scratch& scratch) {
  const std::string answer =
      output_of({{mpirun, "--version"}, current_environment()}, scratch.folder() / "version");
  const std::string said = first_line(answer);
  const std::string library = detail::mpi_library_version();
  const std::string number = library.substr(library.find_last_of(" v") + 1);
  const bool is_hydra = answer.find("HYDRA") != std::string::npos;
  if (is_hydra != detail::is_open_mpi() && answer.find(' ' + number + '\n') != std::string::npos) {
    return {Health::ok, "MPI", fmt::format("{}, with {}", library, mpirun.string())};
  }
  return {Health::warning, "MPI",
          fmt::format("Lockstep uses {}, but {} is '{}'", library, mpirun.string(), said),
          "Put that library's own mpirun first on the PATH, as by loading its module."};
}

std::string indented(const std::string& text) {
  std::string result;
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) result += fmt::format("\n{:24}| {}", "", line);
  return result;
}

/// Runs the command. If it fails, returns how, and what it printed.
std::optional<std::string> failure_of(Command command, const std::filesystem::path& log) {
  const detail::Descriptor output = open_file(log, O_WRONLY | O_CREAT);
  const pid_t process = spawn(std::move(command),
                              {{STDOUT_FILENO, output.number()}, {STDERR_FILENO, output.number()}});
  int status = 0;
  const bool ended = detail::poll_for(
      longest_trial, [&] { return waitpid(process, &status, WNOHANG) == process; });
  if (!ended) {
    kill(process, SIGKILL);
    waitpid(process, &status, 0);
  }
  if (status == 0) return std::nullopt;
  return fmt::format("{}:{}", ended ? "failed" : "did not end", indented(read_text(log)));
}

/// The mpirun of Open MPI 4 often loses the help that it prints for its ranks. A process that has
/// no mpirun prints its own.
Findings explain_failed_job(const std::string& failure, const Scratch& scratch) {
  const std::string cure =
      "Mend what it says. Stale OMPI_MCA_* or LOCKSTEP_* variables are a common cause.";
  Findings findings{
      {Health::problem, "job", fmt::format("a job of {} ranks {}", trial_ranks, failure), cure}};
  const Command alone{{own_program(), "doctor", "--start-mpi"},
                      variables_without_mpirun(current_environment())};
  if (const auto too = failure_of(alone, scratch.folder() / "alone")) {
    findings.push_back({Health::problem, "MPI alone", "one process with no mpirun " + *too, cure});
  }
  return findings;
}

Findings run_trial(const Scratch& scratch) {
  const std::string self = own_program();
  const std::filesystem::path answer = scratch.folder() / "answer";
  const Command job{
      {self, "run", "-n", std::to_string(trial_ranks), self, "doctor", "--patient", answer},
      current_environment()};
  if (const auto failure = failure_of(job, scratch.folder() / "job")) {
    return explain_failed_job(*failure, scratch);
  }

  Findings findings{
      {Health::ok, "job", fmt::format("{} ranks met, and their sum is right", trial_ranks)}};
  if (read_text(answer) == has_threads) {
    findings.push_back({Health::ok, "thread level", std::string(has_threads)});
  } else {
    findings.push_back({Health::warning, "thread level",
                        "below MPI_THREAD_SERIALIZED, so no gradient travels during backward",
                        "Use an MPI that was built with support for threads."});
  }
  findings.push_back(check_transport(scratch));
  return findings;
}

}  // namespace

Findings check_mpi() {
  const auto mpirun = look_for_mpirun();
  if (!mpirun) {
    return {{Health::problem, "MPI", "there is no mpirun on the PATH",
             fmt::format("Install {}, or load its module.", package_of_mpirun())}};
  }
  const Scratch scratch;
  scratch.create();
  const detail::OnExit remove([&] { scratch.remove(); });
  Findings findings = run_trial(scratch);
  findings.insert(findings.begin(), check_mpirun(*mpirun, scratch));
  return findings;
}

int run_trial_rank(const std::string& answer) {
  const Group world = Group::world();
  const Array ones = Array::full({1}, 1);
  world.all_reduce(ones);
  if (ones.item<int>() != trial_ranks) {
    detail::fail("the ranks counted {} of them, not {}", ones.item<int>(), trial_ranks);
  }
  if (world.rank() == 0) detail::save_text(answer, detail::mpi_allows_threads() ? has_threads : "");
  return 0;
}

}  // namespace lockstep::launcher::doctor
