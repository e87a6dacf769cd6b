#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <ostream>
#include <string>

#include <lockstep/base/environment.h>
#include <lockstep/base/launcher_environment.h>
#include <lockstep/train/logging/progress.h>

namespace lockstep::detail {
namespace {

constexpr std::string_view erase_line = "\r\x1b[K";
constexpr double seconds_between_redraws = 0.1;
constexpr double seconds_between_lines = 5;

/// As in "2:05" or "1:02:05".
std::string clock_text(double seconds) {
  const auto whole = static_cast<std::int64_t>(std::min(std::ceil(seconds), 1e15));
  if (whole < 3600) return fmt::format("{}:{:02}", whole / 60, whole % 60);
  return fmt::format("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60);
}

/// What the process's standard output is, such as "/dev/pts/3". Empty if that cannot be seen.
std::string output_of(pid_t process) {
  std::error_code ignored;
  return std::filesystem::read_symlink(fmt::format("/proc/{}/fd/1", process), ignored);
}

}  // namespace

bool output_reaches_terminal() {
  if (isatty(STDOUT_FILENO) == 0 || environment_text("TERM").value_or("dumb") == "dumb") {
    return false;
  }
  if (!launcher_rank()) return true;

  // mpirun gives each rank a terminal even when its own output goes to a file. So ask about the
  // output of mpirun: the nearest ancestor that does not share ours.
  const std::string own = output_of(getpid());
  pid_t ancestor = getppid();
  while (ancestor > 0 && output_of(ancestor) == own) {
    ancestor = static_cast<pid_t>(process_status(ancestor, "PPid"));
  }
  const std::string output = output_of(ancestor);
  return output.starts_with("/dev/pts/") || output.starts_with("/dev/tty");
}

std::string loss_text(double loss) {
  if (std::isnan(loss)) return "nan";  // Never "-nan".
  return loss != 0 && std::abs(loss) < 0.01 ? fmt::format("{:.2e}", loss)
                                            : fmt::format("{:.4f}", loss);
}

Progress::~Progress() {
  if (line_is_open_) out_ << '\n' << std::flush;
}

void Progress::update(std::int64_t step, double loss, double seconds) {
  if (seconds < next_update_ && step < length_.steps) return;
  next_update_ = seconds + (redraws_ ? seconds_between_redraws : seconds_between_lines);

  const auto epoch_of = [&](std::int64_t done) { return (done - 1) / length_.steps_per_epoch + 1; };
  const double steps_per_second = static_cast<double>(step - length_.first_step) / seconds;
  const double samples_per_step =
      static_cast<double>(length_.samples_per_epoch) / static_cast<double>(length_.steps_per_epoch);
  const double rate = steps_per_second * samples_per_step;
  const std::string line =
      fmt::format("epoch {}/{}  step {}/{}  loss {}  {} samples/s  {} left", epoch_of(step),
                  epoch_of(length_.steps), step, length_.steps, loss_text(loss),
                  rate < 10 ? fmt::format("{:.2g}", rate) : fmt::format("{:.0f}", rate),
                  clock_text(static_cast<double>(length_.steps - step) / steps_per_second));

  if (redraws_ && step < length_.steps) {
    out_ << erase_line << line << std::flush;
    line_is_open_ = true;
  } else {
    say(line);
  }
}

void Progress::say(std::string_view line) {
  out_ << (line_is_open_ ? erase_line : "") << line << '\n' << std::flush;
  line_is_open_ = false;
}

}  // namespace lockstep::detail
