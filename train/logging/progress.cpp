#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <ostream>
#include <string>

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

}  // namespace

Progress::~Progress() {
  if (line_is_open_) out_ << '\n' << std::flush;
}

void Progress::update(std::int64_t step, double loss, double seconds) {
  if (seconds < next_update_ && step < plan_.steps) return;
  next_update_ = seconds + (redraws_ ? seconds_between_redraws : seconds_between_lines);

  if (std::isnan(loss)) loss = NAN;  // Never "-nan".
  const auto epoch_of = [&](std::int64_t done) { return (done - 1) / plan_.steps_per_epoch + 1; };
  const double steps_per_second = static_cast<double>(step - plan_.first_step) / seconds;
  const double samples_per_step =
      static_cast<double>(plan_.samples_per_epoch) / static_cast<double>(plan_.steps_per_epoch);
  const std::string line = fmt::format(
      "epoch {}/{}  step {}/{}  loss {:.4f}  {:.0f} samples/s  {} left", epoch_of(step),
      epoch_of(plan_.steps), step, plan_.steps, loss, steps_per_second * samples_per_step,
      clock_text(static_cast<double>(plan_.steps - step) / steps_per_second));

  if (redraws_ && step < plan_.steps) {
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
