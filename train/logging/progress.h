#pragma once

#include <cstdint>
#include <iosfwd>
#include <string>
#include <string_view>

namespace lockstep::detail {

/// Whether standard output ends up on a terminal that can redraw a line.
bool output_reaches_terminal();

/// With four decimals, or with an exponent if those would hide most of it.
std::string loss_text(double);

/// How long a run is, and where this process joined it.
struct RunLength {
  std::int64_t steps = 0;
  std::int64_t steps_per_epoch = 1;
  std::int64_t samples_per_epoch = 1;
  std::int64_t first_step = 0;  ///< How many steps had ended before a resume.
};

/// Shows how far training is: on one line that is redrawn, or else on a plain line now and then.
class Progress {
 public:
  Progress(std::ostream& out, bool redraws, RunLength length)
      : out_(out), redraws_(redraws), length_(length) {}
  Progress(const Progress&) = delete;
  /// Ends a line that is being redrawn, so that an error message starts on its own.
  ~Progress();

  /// `step` steps are done, `seconds` after the first began. Most calls print nothing.
  void update(std::int64_t step, double loss, double seconds);
  /// Prints a line that stays.
  void say(std::string_view line);

 private:
  std::ostream& out_;
  bool redraws_;
  RunLength length_;
  double next_update_ = 0;
  bool line_is_open_ = false;
};

}  // namespace lockstep::detail
