// How what the ranks print reaches the user.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include <lockstep/base/file.h>

namespace lockstep::launcher {

/// The launcher's standard output and error. A thread writes them, so that a slow reader holds up
/// the ranks that print, but not the heartbeats or the answer to a signal.
class Console {
 public:
  Console();
  Console(const Console&) = delete;
  ~Console();

  /// Puts `label` before each line. A line that another writer has left open is ended first.
  void write(int stream, const std::string& label, std::string_view text);
  /// Prints a message of the launcher itself.
  void say(std::string_view text);

  /// Whether so much is queued that the launcher should stop reading from the ranks.
  bool is_behind() const;
  bool is_flushed() const;
  /// Whether a reader has gone, as `head` does.
  bool is_broken() const;

 private:
  struct Queue;
  struct Writer {
    int stream;
    std::string label;
    bool operator==(const Writer&) const = default;
  };

  std::shared_ptr<Queue> queue_;  ///< Shared with the thread, which may be blocked for ever.
  std::optional<Writer> open_line_;
};

/// One output stream of a process. The process opens it by its path, and what it writes goes to
/// the console in whole lines, and to a log. Nothing is lost when the process is killed.
class OutputForwarder {
 public:
  struct Options {
    int stream;  ///< STDOUT_FILENO or STDERR_FILENO.
    std::string label;
    /// C and Python hold back what they print, unless it goes to a terminal.
    bool as_terminal = false;
    std::optional<std::filesystem::path> log;
    bool is_shown = true;
  };

  OutputForwarder(const std::filesystem::path&, Console&, Options);

  int descriptor() const { return source_.number(); }
  /// Passes on some of what has been written, and says whether there was any.
  bool forward();
  /// Passes on all of it, an unfinished line included.
  void drain();
  /// The last line that was neither blank nor part of Open MPI's backtrace after a signal.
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
