#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <thread>

#include <lockstep/base/environment.h>
#include <lockstep/base/file.h>
#include <lockstep/base/polling.h>
#include <lockstep/base/scoped.h>
#include <lockstep/comm/watchdog/codec.h>
#include <lockstep/comm/watchdog/verdict.h>

namespace lockstep::detail::watchdog {
namespace {

/// mpirun takes up to two seconds more to be rid of the other ranks.
constexpr Seconds time_to_unwind{1.4};
constexpr Seconds time_to_flush{0.1};

struct Verdict {
  std::atomic<bool> is_claimed = false;
  std::string text;
  std::atomic<bool> stands = false;
};

Verdict& the_verdict() {
  static Immortal<Verdict> instance;
  return instance.value;
}

void end_process_soon() {
  std::thread([] {
    std::this_thread::sleep_for(time_to_unwind);
    // A stream may be locked for good, or its pipe full.
    std::thread([] { std::fflush(nullptr); }).detach();
    std::this_thread::sleep_for(time_to_flush);
    _exit(EXIT_FAILURE);
  }).detach();
}

void give_verdict(const Failure& failure, bool aloud) {
  Verdict& verdict = the_verdict();
  if (verdict.is_claimed.exchange(true)) return;
  end_process_soon();
  if (aloud) {
    record_first_cause(failure);
    std::fputs(fmt::format("lockstep: {}\n", failure.text).c_str(), stderr);
  }
  verdict.text = failure.text;
  verdict.stands = true;
}

void write_line(const Descriptor& file, const std::string& path, const std::string& line) {
  try {
    write_all(file, line + '\n');
  } catch (const Error& error) {
    warn(fmt::format("{}: {}", path, error.what()));
  }
}

}  // namespace

void accept_verdict(const std::string& text) { give_verdict({.text = text}, false); }

void pronounce_verdict(const Failure& failure) { give_verdict(failure, true); }

std::optional<std::string> standing_verdict() {
  if (!the_verdict().stands) return std::nullopt;
  return the_verdict().text;
}

void record_first_cause(const Failure& failure) {
  const auto path = environment_text("LOCKSTEP_VERDICT_FILE");
  if (!path) return;
  const Descriptor file(open(path->c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
  if (!file.is_open()) return;
  record_failure(failure);  // First, so that a launcher which finds the text finds the value too.
  write_line(file, *path, failure.text);
}

void record_failure(const Failure& failure) {
  const auto path = environment_text("LOCKSTEP_FAILURE_FILE");
  if (!path) return;
  const Descriptor file(open(path->c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600));
  if (file.is_open()) write_line(file, *path, encode(failure));
}

}  // namespace lockstep::detail::watchdog
