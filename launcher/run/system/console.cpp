#include <poll.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include <lockstep/launcher/run/system/console.h>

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

}  // namespace lockstep::launcher
