#include <algorithm>
#include <limits>
#include <mutex>
#include <numeric>
#include <vector>

#include <lockstep/base/environment.h>
#include <lockstep/base/fail.h>
#include <lockstep/comm/core/group_state.h>
#include <lockstep/comm/core/interruption.h>
#include <lockstep/comm/mpi/point_to_point.h>
#include <lockstep/comm/mpi/subcommunicator.h>
#include <lockstep/comm/mpi/world.h>
#include <lockstep/comm/watchdog/config.h>
#include <lockstep/comm/watchdog/verdict.h>

namespace lockstep::detail {
namespace {

/// A peer's last message may still be on its way when the news of its departure has come.
constexpr Seconds time_for_last_message{1};

Group duplicate_for_notices(const Group& group) {
  GroupOptions options = GroupAccess::state(group).link->options();
  options.share_memory = options.uses_mpi_collectives = false;
  return duplicate_with(group, options);
}

}  // namespace

struct PointToPoint::State {
  explicit State(const Group& parent) : group(duplicate_for_notices(parent)) {
    if (group.size() == 1) return;
    std::vector<int> everyone(group.size());
    std::iota(everyone.begin(), everyone.end(), 0);
    group.barrier();
    communicator.emplace(link(), everyone);
  }

  MpiLink& link() const { return dynamic_cast<MpiLink&>(*GroupAccess::state(group).link); }

  /// Why the peer has left, if it has. With no peer, why one has, if all have.
  std::optional<std::string> departure_of(std::optional<int> peer) {
    const std::scoped_lock lock(mutex);
    for (Notice& notice : link().collect_notices()) departures.push_back(std::move(notice.text));
    std::optional<std::string> reason;
    for (int rank = peer.value_or(0); rank <= peer.value_or(group.size() - 1); ++rank) {
      if (rank == group.rank()) continue;
      // Another rank may have passed the notice on, so only its text tells whose it is.
      const std::string subject = link().name_of(rank) + " ";
      const auto found = std::ranges::find_if(
          departures, [&](const std::string& text) { return text.starts_with(subject); });
      if (found == departures.end()) return std::nullopt;
      reason = *found;
    }
    return reason;
  }

  const Group group;  ///< It makes no collectives, and serves to hear who has left.
  const watchdog::Limits limits = watchdog::Limits::from_environment();
  std::optional<Subcommunicator> communicator;
  std::mutex mutex;
  std::vector<std::string> departures;
};

struct PointToPoint::Request {
  Request(std::shared_ptr<State> owner, bool is_send, Array values, std::optional<int> other,
          int tag)
      : state(std::move(owner)), sends(is_send), array(std::move(values)), peer(other) {
    const Group& group = state->group;
    if (is_forked_from_rank())
      fail<GroupError>("{}: a child of fork() cannot use its parent's group", op());
    if (group.size() == 1 ||
        (peer && (*peer < 0 || *peer >= group.size() || *peer == group.rank()))) {
      fail("{}: {} is no peer of rank {} in a group of {}", op(), peer_name(), group.rank(),
           group.size());
    }
    if (array.nbytes() > std::numeric_limits<int>::max()) {
      fail("{}: a message has less than 2 GiB, not {} bytes", op(), array.nbytes());
    }
    const auto lock = lock_mpi();
    if (tag < 0 || tag > network().last_tag_)
      fail("{}: the tag {} is not from 0 to {}", op(), tag, network().last_tag_);
    if (network().closed_) fail<GroupError>("{}: MPI has ended", op());
    const auto bytes = static_cast<int>(array.nbytes());
    MPI_Comm communicator = state->communicator.value().handle();
    const int rank = peer.value_or(MPI_ANY_SOURCE);
    // NOLINTBEGIN(clang-analyzer-optin.mpi.MPI-Checker): is_done() completes the request.
    check_mpi(op(),
              sends ? MPI_Isend(array.data(), bytes, MPI_BYTE, rank, tag, communicator, &handle)
                    : MPI_Irecv(array.data(), bytes, MPI_BYTE, rank, tag, communicator, &handle));
  }
  // NOLINTEND(clang-analyzer-optin.mpi.MPI-Checker)
  Request(const Request&) = delete;
  Request& operator=(const Request&) = delete;

  /// A transfer that nobody has waited for goes on.
  ~Request() {
    if (is_forked_from_rank()) return;
    const auto lock = lock_mpi();
    if (network().closed_ || handle == MPI_REQUEST_NULL) return;
    MPI_Test(&handle, &done, &status);
    if (done != 0 || handle == MPI_REQUEST_NULL) return;
    MPI_Request_free(&handle);
    network().abandoned_.push_back(array);
  }

  const char* op() const { return sends ? "send" : "recv"; }
  std::string peer_name() const { return peer ? fmt::format("rank {}", *peer) : "any rank"; }
  Network& network() const { return *state->link().network(); }

  bool is_done() {
    const auto lock = lock_mpi();
    if (network().closed_) fail<GroupError>("{}: MPI has ended", op());
    if (done == 0 && code == MPI_SUCCESS) code = MPI_Test(&handle, &done, &status);
    int kind = MPI_SUCCESS;
    MPI_Error_class(code, &kind);
    if (kind == MPI_ERR_TRUNCATE) {
      fail<GroupError>("recv: {} has sent more than the {} bytes that are expected", peer_name(),
                       array.nbytes());
    }
    check_mpi(op(), code);
    return done != 0;
  }

  int checked_source() const {
    const auto lock = lock_mpi();
    int bytes = 0;
    MPI_Get_count(&status, MPI_BYTE, &bytes);
    if (std::cmp_not_equal(bytes, array.nbytes())) {
      fail<GroupError>("recv: rank {} has sent {} bytes, but {} are expected", status.MPI_SOURCE,
                       bytes, array.nbytes());
    }
    return status.MPI_SOURCE;
  }

  const std::shared_ptr<State> state;
  const bool sends;
  const Array array;
  const std::optional<int> peer;
  // lock_mpi() guards these.
  MPI_Request handle = MPI_REQUEST_NULL;
  MPI_Status status{};
  int code = MPI_SUCCESS;
  int done = 0;
};

int PointToPoint::Transfer::wait() const {
  Request& request = *request_;
  State& state = *request.state;
  const Stopwatch stopwatch;
  std::optional<Stopwatch> since_departure;
  for (bool has_warned = false; !request.is_done();) {
    const Seconds waited = stopwatch.elapsed();
    if (is_interrupted()) state.link().interrupt();
    if (const auto* verdict = watchdog::standing_verdict())
      fail<GroupError>("{}: {}", request.op(), verdict->text);
    if (state.link().broken()) fail<GroupError>("{}: the group was aborted", request.op());
    if (const auto reason = state.departure_of(request.peer)) {
      if (!since_departure) since_departure.emplace();
      if (since_departure->elapsed() > time_for_last_message)
        fail<GroupError>("{}: {}", request.op(), *reason);
    }
    if (waited.count() > state.limits.wait) {
      fail<GroupError>("{}: waited {} s for {} (LOCKSTEP_TIMEOUT sets the limit)", request.op(),
                       state.limits.wait, request.peer_name());
    }
    if (waited.count() > state.limits.long_wait() && !std::exchange(has_warned, true)) {
      warn(fmt::format("{}: has waited {:.0f} s for {}", request.op(), waited.count(),
                       request.peer_name()));
    }
    pause_between_polls(waited, /*urgent=*/true);
  }
  return request.sends ? request.peer.value() : request.checked_source();
}

PointToPoint::PointToPoint(const Group& group) : state_(std::make_shared<State>(group)) {}

PointToPoint::Transfer PointToPoint::send(const Array& array, int peer, int tag) const {
  return Transfer(std::make_shared<Request>(state_, true, array, peer, tag));
}

PointToPoint::Transfer PointToPoint::receive(const Array& array, std::optional<int> peer,
                                             int tag) const {
  return Transfer(std::make_shared<Request>(state_, false, array, peer, tag));
}

void PointToPoint::abort(const std::string& reason) const { state_->group.abort(reason); }

}  // namespace lockstep::detail
