#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include <lockstep/base/file.h>
#include <lockstep/launcher/run/system/console.h>

namespace lockstep::launcher {

/// One output stream of a process. The process opens it by its path, and what it writes goes to
/// the console in whole lines, and to a log. Nothing is lost when the process is killed.
class OutputForwarder {
 public:
  struct Options {
    int stream;  ///< Of the console.
    std::string label;
    /// C and Python hold back what they print, unless it goes to a terminal.
    bool as_terminal = false;
    std::optional<std::filesystem::path> log;
  };

  OutputForwarder(const std::filesystem::path&, Console&, Options);

  int descriptor() const { return source_.number(); }
  /// Passes on some of what has been written, and says whether there was any.
  bool forward();
  /// Passes on all of it, an unfinished line included.
  void drain();
  /// The last that was not blank, nor part of the backtrace that Open MPI prints at a signal.
  const std::string& last_line() const { return last_line_; }

 private:
  bool make_terminal(const std::filesystem::path&);
  void make_pipe(const std::filesystem::path&);
  void write_log(std::string_view);
  void remember(std::string_view line);
  void release(std::size_t count);

  Console& console_;
  Options options_;
  detail::Descriptor source_;
  detail::Descriptor writing_end_;  ///< Held open, so that the source never ends.
  detail::Descriptor log_;
  std::string held_;
  std::string last_line_;
  bool is_in_backtrace_ = false;
};

}  // namespace lockstep::launcher
