#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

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
  /// The launcher's own words.
  void say(std::string_view text);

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

}  // namespace lockstep::launcher
