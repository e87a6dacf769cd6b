#include <absl/synchronization/mutex.h>
#include <grpcpp/alarm.h>
#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/server_builder.h>

#include <limits>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include <lockstep/base/fail.h>
#include <lockstep/comm/control/connection.h>
#include <lockstep/comm/control/rpc.h>

namespace lockstep::detail::watchdog {

struct EventLoop::State {
  using Completion = std::function<void(bool ok)>;
  struct Pending {
    Completion completion;
    std::shared_ptr<Stream> stream;  ///< Kept alive until then.
  };

  // Debian's Abseil would otherwise look for deadlocks at each of gRPC's locks, at great cost.
  State() { absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore); }

  void* tag(Completion completion, std::shared_ptr<Stream> stream) {
    auto entry = std::make_unique<Pending>(Pending{std::move(completion), std::move(stream)});
    void* address = entry.get();
    pending.emplace(address, std::move(entry));
    return address;
  }
  void accept_next();

  grpc::AsyncGenericService service;
  std::unique_ptr<grpc::CompletionQueue> queue;
  RpcServer server;
  OnCall on_call;
  std::map<void*, std::unique_ptr<Pending>> pending;

  std::mutex alarm_mutex;
  std::optional<grpc::Alarm> alarm;  ///< While it is set. Its address is its tag.
};

namespace {

std::string text_of(const grpc::ByteBuffer& buffer) {
  std::vector<grpc::Slice> slices;
  std::string text;
  if (!buffer.Dump(&slices).ok()) return text;
  for (const grpc::Slice& slice : slices) text.append(slice.begin(), slice.end());
  return text;
}

/// What the two ends share. gRPC allows each one read and one write at a time.
template <class Context, class Pipe>
class StreamOf : public Stream, public std::enable_shared_from_this<Stream> {
 public:
  explicit StreamOf(EventLoop::State& loop) : loop_(loop) {}

  void start(Handlers handlers) override {
    handlers_ = std::move(handlers);
    if constexpr (std::is_same_v<Context, grpc::ClientContext>) {
      call->StartCall(then(&StreamOf::open));
    } else {
      open();
    }
  }

  void send(std::string text) override {
    unsent_ = std::move(text);
    if (is_open_ && !is_writing_) write();
  }

  bool is_sending() const override { return !is_over_ && is_writing_; }

  void cancel() override {
    if (!std::exchange(is_over_, true)) context.TryCancel();
  }

  Context context;
  std::unique_ptr<Pipe> call;

 private:
  void* then(void (StreamOf::*step)()) {
    const auto completion = [this, step](bool ok) {
      if (is_over_) return;
      if (ok) return (this->*step)();
      // What has arrived is still to be read, and the read will fail in its turn.
      // NOLINTNEXTLINE(bugprone-compare-pointer-to-member-virtual-function): no step is virtual.
      if (step == &StreamOf::write) return;
      cancel();
      if (handlers_.on_close) handlers_.on_close();
    };
    return loop_.tag(completion, shared_from_this());
  }

  void open() {
    is_open_ = true;
    if (handlers_.on_open) handlers_.on_open();
    if (!is_writing_) write();
    read();
  }

  void read() {
    if (!is_over_) call->Read(&incoming_, then(&StreamOf::deliver));
  }

  void deliver() {
    handlers_.on_message(text_of(incoming_));
    read();
  }

  void write() {
    is_writing_ = unsent_ && !is_over_;
    if (!is_writing_) return;
    const grpc::Slice slice(*std::exchange(unsent_, {}));
    call->Write(grpc::ByteBuffer(&slice, 1), then(&StreamOf::write));
  }

  EventLoop::State& loop_;
  Handlers handlers_;
  grpc::ByteBuffer incoming_;
  std::optional<std::string> unsent_;
  bool is_open_ = false;
  bool is_writing_ = false;
  bool is_over_ = false;
};

}  // namespace

void EventLoop::State::accept_next() {
  using Pipe = grpc::GenericServerAsyncReaderWriter;
  const auto stream = std::make_shared<StreamOf<grpc::GenericServerContext, Pipe>>(*this);
  stream->call = std::make_unique<Pipe>(&stream->context);
  const auto accept = [this, stream](bool ok) {
    if (!ok || !on_call) return;
    accept_next();
    on_call(stream->context.method(), stream);
  };
  service.RequestCall(&stream->context, stream->call.get(), queue.get(),
                      static_cast<grpc::ServerCompletionQueue*>(queue.get()), tag(accept, nullptr));
}

EventLoop::EventLoop() : state_(std::make_unique<State>()) {
  state_->queue = std::make_unique<grpc::CompletionQueue>();
}

EventLoop::EventLoop(const std::string& address, const Secret& secret, OnCall on_call)
    : state_(std::make_unique<State>()) {
  state_->server = serve_rpc(address, secret, [&](grpc::ServerBuilder& builder) {
    // The watchdog's own limits say when a silent peer is lost, so gRPC is to send no pings.
    builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, std::numeric_limits<int>::max());
    builder.AddChannelArgument(GRPC_ARG_HTTP2_BDP_PROBE, 0);
    builder.RegisterAsyncGenericService(&state_->service);
    state_->queue = builder.AddCompletionQueue();
  });
  if (!state_->server.server) fail("cannot listen at {}", address);
  state_->on_call = std::move(on_call);
  state_->accept_next();
}

EventLoop::~EventLoop() {
  state_->on_call = nullptr;
  for (const auto& [tag, entry] : state_->pending) {
    if (entry->stream) entry->stream->cancel();
  }
  const std::size_t accepting = state_->server.server ? 1 : 0;
  run_until(Seconds(1), [&] { return state_->pending.size() <= accepting; });
  if (state_->server.server) state_->server.server->Shutdown(std::chrono::system_clock::now());
  state_->queue->Shutdown();
  void* tag = nullptr;
  for (bool ok = false; state_->queue->Next(&tag, &ok);) state_->pending.erase(tag);
}

int EventLoop::port() const { return state_->server.port; }

std::shared_ptr<Stream> EventLoop::call(const std::string& address, const Secret& secret,
                                        const char* method) {
  const auto stream =
      std::make_shared<StreamOf<grpc::ClientContext, grpc::GenericClientAsyncReaderWriter>>(
          *state_);
  stream->call = grpc::GenericStub(connect_rpc(address, secret))
                     .PrepareCall(&stream->context, method, state_->queue.get());
  return stream;
}

void EventLoop::run_once(Seconds limit) {
  const auto micros = std::chrono::ceil<std::chrono::microseconds>(limit).count();
  const gpr_timespec deadline =
      gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC), gpr_time_from_micros(micros, GPR_TIMESPAN));
  void* tag = nullptr;
  bool ok = false;
  if (state_->queue->AsyncNext(&tag, &ok, deadline) != grpc::CompletionQueue::GOT_EVENT) return;
  if (tag == &state_->alarm) {
    const std::scoped_lock lock(state_->alarm_mutex);
    state_->alarm.reset();
  } else {
    state_->pending.extract(tag).mapped()->completion(ok);
  }
}

void EventLoop::run_until(Seconds limit, const std::function<bool()>& done) {
  const Stopwatch stopwatch;
  while (!done() && stopwatch.elapsed() < limit) run_once(limit - stopwatch.elapsed());
}

void EventLoop::wake() {
  const std::scoped_lock lock(state_->alarm_mutex);
  if (state_->alarm) return;
  state_->alarm.emplace().Set(state_->queue.get(), gpr_now(GPR_CLOCK_MONOTONIC), &state_->alarm);
}

}  // namespace lockstep::detail::watchdog
