#include <absl/synchronization/mutex.h>
#include <grpc/support/log.h>
#include <grpcpp/alarm.h>
#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/grpcpp.h>

#include <deque>
#include <limits>
#include <map>
#include <mutex>
#include <thread>
#include <type_traits>
#include <utility>
#include <vector>

#include <lockstep/base/environment.h>
#include <lockstep/comm/control/rpc.h>

namespace lockstep::detail::control {

struct Rpc::State : std::enable_shared_from_this<State> {
  using Completion = std::function<void(bool ok)>;
  /// An operation that gRPC has not completed yet. Its address is its tag.
  struct Pending {
    Completion completion;
    std::shared_ptr<Stream> stream;
  };

  State(EventLoop&, const Secret&);

  void* tag(Completion, std::shared_ptr<Stream>);
  void start_polling();
  void accept_next();

  EventLoop& loop;
  const Secret secret;
  grpc::AsyncGenericService service;
  std::unique_ptr<grpc::CompletionQueue> queue;
  std::unique_ptr<grpc::Server> server;
  int port = 0;
  OnCall on_call;
  std::map<void*, std::unique_ptr<Pending>> pending;
  std::thread poller;
};

namespace {

void set_up_grpc() {
  // Debian's Abseil would otherwise look for deadlocks at each of gRPC's locks, at great cost.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
#if !defined(GRPC_CPP_VERSION_MINOR) || GRPC_CPP_VERSION_MINOR < 65
  // gRPC would log every refused stranger and every port in use. Its callers say what matters.
  if (!environment_text("GRPC_VERBOSITY")) gpr_set_log_function([](gpr_log_func_args*) {});
#endif
  grpc_init();  // Never undone, since shutting gRPC down waits for attempts to connect.
}

std::string bytes_of(const grpc::ByteBuffer& buffer) {
  std::vector<grpc::Slice> slices;
  std::string text;
  if (!buffer.Dump(&slices).ok()) return text;
  for (const grpc::Slice& slice : slices) text.append(slice.begin(), slice.end());
  return text;
}

/// gRPC gives every failure to connect the same code, so only its message tells them apart.
CallEnd classify(const grpc::Status& status) {
  const std::string& message = status.error_message();
  const auto mentions = [&](const char* text) { return message.find(text) != std::string::npos; };
  const std::size_t colon = message.rfind(": ");
  return {.was_refused = mentions("Connection refused"),
          .is_stranger = mentions("Ssl handshake failed") || mentions("Tls handshake failed"),
          .reason = colon == std::string::npos ? message : message.substr(colon + 2)};
}

/// Either end of a call. gRPC allows each end one read and one write at a time.
template <class Context, class Call>
class StreamEnd : public Stream, public std::enable_shared_from_this<Stream> {
 public:
  explicit StreamEnd(Rpc::State& rpc) : rpc_(rpc) {}

  void start(Handlers handlers) override {
    handlers_ = std::move(handlers);
    if constexpr (is_caller) {
      call->StartCall(then([this](bool ok) { ok ? open() : finish(); }));
    } else {
      open();
    }
  }

  void send(std::string message) override {
    if (is_over_) return;
    unsent_.push_back(std::move(message));
    if (can_write_) write();
  }

  void send_latest(std::string message) override {
    unsent_.clear();
    send(std::move(message));
  }

  bool is_sending() const override { return !is_over_ && !can_write_; }

  void cancel() override {
    if (!std::exchange(is_over_, true)) context.TryCancel();
  }

  Context context;
  std::unique_ptr<Call> call;

 private:
  static constexpr bool is_caller = std::is_same_v<Context, grpc::ClientContext>;

  void* then(Rpc::State::Completion step) {
    const auto unless_over = [this, step = std::move(step)](bool ok) {
      if (!is_over_) step(ok);
    };
    return rpc_.tag(unless_over, shared_from_this());
  }

  void open() {
    if (handlers_.on_open) handlers_.on_open();
    write();
    read();
  }

  void read() {
    if (is_over_) return;
    call->Read(&incoming_, then([this](bool ok) {
      if (!ok) return finish();
      has_read_ = true;
      handlers_.on_message(bytes_of(incoming_));
      read();
    }));
  }

  void write() {
    if (is_over_ || is_finishing_) return;
    can_write_ = unsent_.empty();
    if (can_write_) return;
    const grpc::Slice slice(unsent_.front());
    unsent_.pop_front();
    // After a failed write, what has arrived is still to be read. The read then fails in its turn.
    call->Write(grpc::ByteBuffer(&slice, 1), then([this](bool ok) {
                  if (ok) write();
                }));
  }

  void finish() {
    const bool is_idle = std::exchange(can_write_, false);
    is_finishing_ = true;
    const auto close = [this](bool /*ok*/) {
      cancel();
      if (handlers_.on_close) handlers_.on_close(classify(status_));
    };
    if constexpr (is_caller) {
      call->Finish(&status_, then(close));
    } else if (is_idle && !has_read_) {
      // The launcher of version 0.1 makes an empty call, and knows a coordinator by this answer.
      call->Finish({grpc::StatusCode::INVALID_ARGUMENT, "the call had no message"}, then(close));
    } else {
      close(true);
    }
  }

  Rpc::State& rpc_;
  Handlers handlers_;
  grpc::ByteBuffer incoming_;
  grpc::Status status_;
  std::deque<std::string> unsent_;
  bool can_write_ = false;  ///< The stream is open, and no write is under way.
  bool has_read_ = false;
  bool is_finishing_ = false;
  bool is_over_ = false;
};

}  // namespace

Rpc::State::State(EventLoop& event_loop, const Secret& shared) : loop(event_loop), secret(shared) {
  static std::once_flag once;
  std::call_once(once, set_up_grpc);
}

void* Rpc::State::tag(Completion completion, std::shared_ptr<Stream> stream) {
  auto entry = std::make_unique<Pending>(Pending{std::move(completion), std::move(stream)});
  void* address = entry.get();
  pending.emplace(address, std::move(entry));
  return address;
}

void Rpc::State::start_polling() {
  poller = std::thread([this, weak = weak_from_this()] {
    void* done = nullptr;
    for (bool ok = false; queue->Next(&done, &ok) && done != &poller;) {
      loop.post([weak, done, ok] {
        if (const auto state = weak.lock()) state->pending.extract(done).mapped()->completion(ok);
      });
    }
  });
}

void Rpc::State::accept_next() {
  using Call = grpc::GenericServerAsyncReaderWriter;
  const auto stream = std::make_shared<StreamEnd<grpc::GenericServerContext, Call>>(*this);
  stream->call = std::make_unique<Call>(&stream->context);
  const auto accept = [this, stream](bool ok) {
    if (!ok) return;
    accept_next();
    on_call(stream->context.method(), stream);
  };
  service.RequestCall(&stream->context, stream->call.get(), queue.get(),
                      static_cast<grpc::ServerCompletionQueue*>(queue.get()), tag(accept, nullptr));
}

Rpc::Rpc(EventLoop& loop, const Secret& secret) : state_(std::make_shared<State>(loop, secret)) {
  state_->queue = std::make_unique<grpc::CompletionQueue>();
  state_->start_polling();
}

Rpc::Rpc(EventLoop& loop, const Secret& secret, const std::string& address, OnCall on_call)
    : state_(std::make_shared<State>(loop, secret)) {
  const TlsIdentity identity(secret);
  grpc::SslServerCredentialsOptions tls(GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  tls.pem_root_certs = identity.authority;
  tls.pem_key_cert_pairs.push_back({identity.key, identity.certificate});

  grpc::ServerBuilder builder;
  // Otherwise two servers would silently share a port.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.AddChannelArgument(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, 10'000);
  // Heartbeat timeouts say when a silent peer is lost, so gRPC is to send no pings of its own.
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, std::numeric_limits<int>::max());
  builder.AddChannelArgument(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  builder.AddListeningPort(address, grpc::SslServerCredentials(tls), &state_->port);
  builder.RegisterAsyncGenericService(&state_->service);
  state_->queue = builder.AddCompletionQueue();
  state_->server = builder.BuildAndStart();
  state_->on_call = std::move(on_call);
  if (state_->server) state_->accept_next();
  state_->start_polling();
}

Rpc::~Rpc() {
  for (const auto& [tag, entry] : state_->pending) {
    if (entry->stream) entry->stream->cancel();
  }
  if (state_->server) state_->server->Shutdown(std::chrono::system_clock::now());
  state_->queue->Shutdown();
  if (state_->poller.joinable()) state_->poller.join();
  void* tag = nullptr;  // After stop_polling(), no other thread drains the queue.
  for (bool ok = false; state_->queue->Next(&tag, &ok);) continue;
}

int Rpc::port() const { return state_->server ? state_->port : 0; }

std::shared_ptr<Stream> Rpc::call(const std::string& address, const char* method) {
  grpc::ChannelArguments arguments;
  arguments.SetSslTargetNameOverride(TlsIdentity::name);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  // Messages are small, so measuring the bandwidth would only double the wake-ups.
  arguments.SetInt(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000);
  // Despite its name, this is how long one attempt to connect may take.
  arguments.SetInt(GRPC_ARG_MIN_RECONNECT_BACKOFF_MS, 5000);
  const TlsIdentity identity(state_->secret);
  const auto tls = grpc::SslCredentials({identity.authority, identity.key, identity.certificate});

  using Caller = StreamEnd<grpc::ClientContext, grpc::GenericClientAsyncReaderWriter>;
  const auto stream = std::make_shared<Caller>(*state_);
  stream->call = grpc::GenericStub(grpc::CreateCustomChannel(address, tls, arguments))
                     .PrepareCall(&stream->context, method, state_->queue.get());
  return stream;
}

bool Rpc::has_open_calls() const { return state_->pending.size() > (state_->server ? 1U : 0U); }

void Rpc::stop_polling() {
  if (!state_->poller.joinable()) return;
  grpc::Alarm alarm;
  alarm.Set(state_->queue.get(), gpr_now(GPR_CLOCK_MONOTONIC), &state_->poller);
  state_->poller.join();
}

}  // namespace lockstep::detail::control
