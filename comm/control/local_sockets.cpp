#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstddef>
#include <deque>
#include <span>
#include <utility>

#include <lockstep/comm/control/local_sockets.h>

namespace lockstep::detail::control {
namespace {

constexpr std::size_t longest_line = 16 << 20;

/// `attach` is bind or connect.
template <class Attach>
Descriptor abstract_socket(const std::string& name, int flags, Attach attach) {
  sockaddr_un address{.sun_family = AF_UNIX};
  const std::size_t length = name.copy(&address.sun_path[1], sizeof address.sun_path - 1);
  Descriptor opened(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | flags, 0));
  if (attach(opened.number(), reinterpret_cast<sockaddr*>(&address),
             static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + length)) != 0) {
    fail_with_errno("use a Unix socket");
  }
  return opened;
}

void poll_for_events(const Descriptor& poller, const Descriptor& socket, std::uint32_t events) {
  epoll_event event{.events = events, .data = {.fd = socket.number()}};
  if (epoll_ctl(poller.number(), EPOLL_CTL_ADD, socket.number(), &event) != 0) {
    fail_with_errno("poll a Unix socket");
  }
}

}  // namespace

class LocalSockets::Connection final : public Stream {
 public:
  Connection(LocalSockets& owner, Descriptor socket) : owner_(owner), socket_(std::move(socket)) {}

  void start(Handlers handlers) override {
    handlers_ = std::move(handlers);
    if (handlers_.on_open) handlers_.on_open();
  }

  void send(std::string message) override {
    if (!socket_.is_open()) return;
    unsent_.push_back(std::move(message) + '\n');
    write();
  }

  void send_latest(std::string message) override {
    unsent_.clear();
    send(std::move(message));
  }

  bool is_sending() const override { return socket_.is_open() && !writing_.empty(); }

  // A forked child may hold the socket too, so closing it would not be enough.
  void cancel() override {
    if (!socket_.is_open()) return;
    shutdown(socket_.number(), SHUT_RDWR);
    epoll_ctl(owner_.poller_.number(), EPOLL_CTL_DEL, socket_.number(), nullptr);
    owner_.connections_.erase(std::exchange(socket_, Descriptor()).number());
  }

  /// A failure shows in read(), once that has taken what had arrived.
  void write() {
    while (!writing_.empty() || !unsent_.empty()) {
      if (writing_.empty()) {
        writing_ = std::move(unsent_.front());
        unsent_.pop_front();
      }
      const ssize_t sent =
          ::send(socket_.number(), writing_.data(), writing_.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
      if (sent < 0) return;
      writing_.erase(0, sent);
    }
  }

  void read() {
    std::array<char, 1 << 14> buffer;
    while (socket_.is_open()) {
      const ssize_t got = recv(socket_.number(), buffer.data(), buffer.size(), MSG_DONTWAIT);
      if (got < 0 && errno == EAGAIN) return;
      if (got <= 0 || incoming_.size() > longest_line) {
        cancel();
        if (handlers_.on_close) handlers_.on_close({});
        return;
      }
      for (const char letter : std::span(buffer.data(), got)) {
        if (letter != '\n') {
          incoming_ += letter;
        } else if (socket_.is_open()) {
          handlers_.on_message(std::exchange(incoming_, {}));
        }
      }
    }
  }

 private:
  LocalSockets& owner_;
  Descriptor socket_;
  Handlers handlers_;
  std::string incoming_;
  std::string writing_;  ///< The rest of a message that has begun to leave.
  std::deque<std::string> unsent_;
};

LocalSockets::LocalSockets() : poller_(epoll_create1(EPOLL_CLOEXEC)) {
  if (!poller_.is_open()) fail_with_errno("make a descriptor to poll with");
}

void LocalSockets::listen(const std::string& name, OnCall on_call) {
  listener_ = abstract_socket(name, SOCK_NONBLOCK, ::bind);
  if (::listen(listener_.number(), SOMAXCONN) != 0) fail_with_errno("listen at a Unix socket");
  poll_for_events(poller_, listener_, EPOLLIN | EPOLLET);
  on_call_ = std::move(on_call);
}

void LocalSockets::stop_listening() { listener_ = Descriptor(); }

std::shared_ptr<Stream> LocalSockets::call(const std::string& name) {
  return adopt(abstract_socket(name, 0, ::connect));
}

std::shared_ptr<LocalSockets::Connection> LocalSockets::adopt(Descriptor socket) {
  poll_for_events(poller_, socket, EPOLLIN | EPOLLOUT | EPOLLET);
  const int number = socket.number();
  return connections_[number] = std::make_shared<Connection>(*this, std::move(socket));
}

void LocalSockets::dispatch() {
  std::array<epoll_event, 256> events{};
  const int count = epoll_wait(poller_.number(), events.data(), events.size(), 0);
  for (const epoll_event& event : std::span(events.data(), std::max(count, 0))) {
    while (event.data.fd == listener_.number()) {
      Descriptor accepted(accept4(listener_.number(), nullptr, nullptr, SOCK_CLOEXEC));
      if (!accepted.is_open()) break;
      on_call_(adopt(std::move(accepted)));
    }
    const auto found = connections_.find(event.data.fd);
    if (found == connections_.end()) continue;
    const std::shared_ptr<Connection> connection = found->second;
    connection->write();
    connection->read();
  }
}

}  // namespace lockstep::detail::control
