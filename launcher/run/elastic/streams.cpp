#include <mutex>

#include <lockstep/launcher/run/elastic/streams.h>

namespace lockstep::launcher {
namespace {

constexpr const char* connection_closed = "its connection has closed";

/// Lets the loop write to a stream that lives only as long as its handler. A write does not wait,
/// since a peer that reads nothing is dropped long before the small messages fill a buffer.
template <class Stream>
class Loan {
 public:
  Loan(grpc::ServerContext* context, Stream* stream) : context_(context), stream_(stream) {}

  void send(const launch::Order& order) {
    const std::scoped_lock lock(mutex_);
    if (stream_ != nullptr) stream_->Write(order);
  }
  void hang_up() {
    const std::scoped_lock lock(mutex_);
    if (stream_ != nullptr) context_->TryCancel();
  }
  void recall() {
    const std::scoped_lock lock(mutex_);
    stream_ = nullptr;
  }

 private:
  std::mutex mutex_;
  grpc::ServerContext* context_;
  Stream* stream_;
};

}  // namespace

std::unique_ptr<Reception> Reception::open(const std::string& address,
                                           const detail::Secret& secret) {
  auto reception = std::make_unique<Reception>();
  reception->server_ = detail::serve_rpc(address, secret, *reception).server;
  return reception->server_ ? std::move(reception) : nullptr;
}

void Reception::admit_to(Coordinator& coordinator, EventLoop& loop) {
  loop_ = &loop;
  coordinator_ = &coordinator;
}

void Reception::close(Seconds patience) {
  if (!server_) return;
  using Clock = std::chrono::system_clock;
  server_->Shutdown(Clock::now() + std::chrono::duration_cast<Clock::duration>(patience));
  server_.reset();
}

grpc::Status Reception::Attend(grpc::ServerContext* context, Stream* stream) {
  launch::Report report;
  if (!stream->Read(&report) || !report.has_join()) {
    return {grpc::StatusCode::INVALID_ARGUMENT, "the first report must be a Join"};
  }
  detail::poll_for(Seconds::max(), [&] { return coordinator_ || context->IsCancelled(); });
  Coordinator* coordinator = coordinator_;
  if (coordinator == nullptr) return grpc::Status::CANCELLED;

  const MemberId id = ++latest_id_;
  const auto loan = std::make_shared<Loan<Stream>>(context, stream);
  const Connection<launch::Order> line{[loan](const launch::Order& order) { loan->send(order); },
                                       [loan] { loan->hang_up(); }};
  loop_->post([=] { coordinator->join(id, line, report.join()); });
  while (stream->Read(&report)) loop_->post([=] { coordinator->receive(id, report); });
  loan->recall();
  loop_->post([=] { coordinator->lose(id, connection_closed); });
  return grpc::Status::OK;
}

Call::Call(const std::shared_ptr<grpc::Channel>& channel, Agent& agent, EventLoop& loop)
    : stub_(launch::Rendezvous::NewStub(channel)),
      stream_(stub_->Attend(&context_)),
      reader_([this, &agent, &loop] {
        for (launch::Order order; stream_->Read(&order);) {
          loop.post([&agent, order, is_current = is_current_] {
            if (*is_current) agent.receive(order);
          });
        }
        loop.post([&agent, is_current = is_current_] {
          if (*is_current) agent.lose_coordinator(connection_closed);
        });
      }) {}

Call::~Call() {
  line().hang_up();
  reader_.join();
  stream_->Finish();
}

Connection<launch::Report> Call::line() {
  return {[this](const launch::Report& report) { stream_->Write(report); },
          [this] {
            *is_current_ = false;
            context_.TryCancel();
          }};
}

}  // namespace lockstep::launcher
