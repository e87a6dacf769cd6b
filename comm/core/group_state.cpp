#include <exception>

#include <lockstep/base/fail.h>
#include <lockstep/base/timeline.h>
#include <lockstep/comm/core/group_state.h>

namespace lockstep::detail {

GroupState::GroupState(const Charter& charter)
    : options(charter.options),
      machines(charter.machines),
      link(charter.network, charter.channel, options),
      node(link, charter.leaders, charter.board),
      teams(link, options.use_nccl),
      queue(std::make_shared<JobQueue>(
          options.use_thread && (!charter.network || charter.network->allows_threads()),
          /*uses_mpi=*/charter.network != nullptr)),
      threads(charter.creator) {}

GroupState::~GroupState() {
  // This ends a collective in flight here, and any in which a peer waits for this rank in vain.
  link.withdraw("has left the group", watchdog::current_stamp());
  queue->close();
}

void GroupState::run(CallDescriptor card, const std::function<void(const Agreement&)>& body) {
  const Span span(SpanKind::blocked, "collective", name_of(card.call.kind));
  const watchdog::BusyScope waiting(watchdog::BusyScope::By::waiting_for_a_group);
  queue->run_in_turn([&] {
    link.begin_collective(card.call);
    try {
      if (options.check_threads && link.size() > 1) card.call.thread = threads.label_caller(*queue);
      body(handshake(link, node, card));
    } catch (const std::exception& failure) {
      link.withdraw(fmt::format("failed: {}", failure.what()));
      teams.disband();
      throw;
    }
    link.finish_collective();
  });
}

void GroupState::run(const Call& call, const std::function<void()>& body) {
  run(CallDescriptor{call}, [&](const Agreement&) { body(); });
}

void GroupState::abort(const std::string& reason) {
  if (queue->is_inherited()) return;
  link.withdraw("aborted: " + reason);
  // This rank may not call MPI again for a long time, and a notice moves only while it does.
  if (const auto& network = link.network()) {
    poll_for(Seconds(0.1), [&] { return network->notices_are_sent(); });
  }
}

}  // namespace lockstep::detail
