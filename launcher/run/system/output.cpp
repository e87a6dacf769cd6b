#include <poll.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <termios.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <condition_variable>
#include <cstdlib>
#include <deque>
#include <mutex>
#include <thread>

#include <lockstep/launcher/run/system/output.h>
#include <lockstep/launcher/run/system/text_files.h>

namespace lockstep::launcher {

struct Console::Queue {
  void push(int stream, std::string text) {
    const std::scoped_lock lock(mutex);
    bytes += text.size();
    pieces.emplace_back(stream, std::move(text));
    changed.notify_one();
  }

  void serve() {
    while (true) {
      std::unique_lock lock(mutex);
      changed.wait(lock, [&] { return closed || !pieces.empty(); });
      if (closed) return;
      const auto [stream, text] = std::move(pieces.front());
      pieces.pop_front();
      lock.unlock();
      write_out(stream, text);
      bytes -= text.size();
    }
  }

  void write_out(int stream, std::string_view text) {
    while (!text.empty()) {
      if (const ssize_t count = ::write(stream, text.data(), text.size()); count >= 0) {
        text.remove_prefix(static_cast<std::size_t>(count));
      } else if (errno == EAGAIN) {
        pollfd room{.fd = stream, .events = POLLOUT};
        poll(&room, 1, -1);
      } else if (errno != EINTR) {
        // A full disk or a closed terminal loses the text, but need not lose the job.
        if (errno == EPIPE) broken = true;
        return;
      }
    }
  }

  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::pair<int, std::string>> pieces;
  bool closed = false;
  std::atomic<std::size_t> bytes = 0;
  std::atomic<bool> broken = false;
};

Console::Console() : queue_(std::make_shared<Queue>()) {
  std::thread([queue = queue_] { queue->serve(); }).detach();
}

Console::~Console() {
  const std::scoped_lock lock(queue_->mutex);
  queue_->closed = true;
  queue_->changed.notify_one();
}

void Console::write(int stream, const std::string& label, std::string_view text) {
  if (text.empty()) return;
  const Writer writer{stream, label};
  if (open_line_ && open_line_ != writer) queue_->push(open_line_->stream, "\n");

  std::string labelled;
  char previous = open_line_ == writer ? ' ' : '\n';
  for (const char letter : text) {
    // A progress bar goes back to the start of its line, and would cover the label.
    const bool starts_line = previous == '\n' || (previous == '\r' && letter != '\n');
    if (starts_line && letter != '\r') labelled += label;
    labelled += previous = letter;
  }
  open_line_ = previous == '\n' ? std::nullopt : std::optional(writer);
  queue_->push(stream, std::move(labelled));
}

void Console::say(std::string_view text) {
  write(STDERR_FILENO, "lockstep: ", std::string(text) + '\n');
}

bool Console::is_behind() const { return queue_->bytes > (std::size_t{4} << 20); }
bool Console::is_flushed() const { return queue_->bytes == 0; }
bool Console::is_broken() const { return queue_->broken; }

OutputForwarder::OutputForwarder(const std::filesystem::path& path, Console& console,
                                 Options options)
    : console_(console), options_(std::move(options)) {
  if (!options_.as_terminal || !make_terminal(path)) make_pipe(path);
  if (options_.log) log_ = open_file(*options_.log, O_WRONLY | O_CREAT | O_APPEND);
}

bool OutputForwarder::make_terminal(const std::filesystem::path& path) {
  source_ = detail::Descriptor(posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC | O_NONBLOCK));
  std::array<char, 64> name{};
  if (!source_.is_open() || grantpt(descriptor()) != 0 || unlockpt(descriptor()) != 0 ||
      ptsname_r(descriptor(), name.data(), name.size()) != 0) {
    return false;
  }
  writing_end_ = detail::Descriptor(open(name.data(), O_WRONLY | O_NOCTTY | O_CLOEXEC));
  termios modes{};
  if (tcgetattr(writing_end_.number(), &modes) != 0) return false;
  cfmakeraw(&modes);  // Or each "\n" would become "\r\n".
  tcsetattr(writing_end_.number(), TCSANOW, &modes);
  if (winsize size{}; ioctl(options_.stream, TIOCGWINSZ, &size) == 0) {
    ioctl(descriptor(), TIOCSWINSZ, &size);
  }
  std::filesystem::create_symlink(name.data(), path);
  return true;
}

void OutputForwarder::make_pipe(const std::filesystem::path& path) {
  if (mkfifo(path.c_str(), 0600) != 0) {
    detail::naming_file(path, [] { detail::fail_with_errno("make a pipe"); });
  }
  source_ = open_file(path, O_RDONLY | O_NONBLOCK);
  writing_end_ = open_file(path, O_WRONLY);
}

bool OutputForwarder::forward() {
  constexpr std::size_t longest_line = 1 << 20;
  const std::string text = read_some(source_);
  if (text.empty()) return false;
  write_log(text);
  held_ += text;
  if (const std::size_t end = text.rfind('\n'); end != std::string::npos) {
    release(held_.size() - text.size() + end + 1);
  }
  // A progress bar never ends its line. A last "\r" may be half of "\r\n".
  const bool is_redrawn = held_.find('\r') < held_.size() - 1;
  if (is_redrawn || held_.size() > longest_line) release(held_.size());
  return true;
}

void OutputForwarder::drain() {
  // More than a pipe holds. A child that the process has left behind may never stop writing.
  constexpr int most_reads = 64;
  for (int reads = 0; reads < most_reads && forward();) ++reads;
  if (!held_.empty()) held_ += '\n';
  release(held_.size());
}

void OutputForwarder::write_log(std::string_view text) {
  try {
    if (log_.is_open()) detail::write_all(log_, text);
  } catch (const Error& error) {
    console_.say(fmt::format("warning: {}: {}", options_.log->string(), error.what()));
    log_ = detail::Descriptor();
  }
}

void OutputForwarder::remember(std::string_view line) {
  constexpr std::size_t longest_quote = 500;
  const std::string words = trimmed(line);
  if (words.ends_with("*** Process received signal ***")) is_in_backtrace_ = true;
  if (!is_in_backtrace_ && !words.empty()) last_line_ = words.substr(0, longest_quote);
  if (words.ends_with("*** End of error message ***")) is_in_backtrace_ = false;
}

void OutputForwarder::release(std::size_t count) {
  const std::string_view text(held_.data(), count);
  if (options_.is_shown) console_.write(options_.stream, options_.label, text);
  for (std::size_t start = 0; start < count;) {
    const std::size_t end = std::min(text.find_first_of("\r\n", start), count);
    remember(text.substr(start, end - start));
    start = end + 1;
  }
  held_.erase(0, count);
}

}  // namespace lockstep::launcher
