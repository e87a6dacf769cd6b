#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <thread>

#include <lockstep/array/files/file.h>
#include <lockstep/array/process.h>
#include <lockstep/array/scoped.h>
#include <lockstep/comm/polling.h>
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

void give_verdict(const std::string& text, bool aloud) {
  Verdict& verdict = the_verdict();
  if (verdict.is_claimed.exchange(true)) return;
  end_process_soon();
  if (aloud) {
    record_first_cause(text);
    std::fputs(fmt::format("lockstep: {}\n", text).c_str(), stderr);
  }
  verdict.text = text;
  verdict.stands = true;
}

}  // namespace

void accept_verdict(const std::string& text) { give_verdict(text, false); }

void pronounce_verdict(const std::string& text) { give_verdict(text, true); }

std::optional<std::string> standing_verdict() {
  if (!the_verdict().stands) return std::nullopt;
  return the_verdict().text;
}

void record_first_cause(std::string_view text) {
  const auto path = environment_text("LOCKSTEP_VERDICT_FILE");
  if (!path) return;
  const Descriptor file(open(path->c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
  try {
    if (file.is_open()) write_all(file, fmt::format("{}\n", text));
  } catch (const Error& error) {
    warn(fmt::format("{}: {}", *path, error.what()));
  }
}

}  // namespace lockstep::detail::watchdog
