#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include <lockstep/array/core/kernel_threads.h>
#include <lockstep/base/environment.h>
#include <lockstep/base/fork.h>
#include <lockstep/base/launcher_environment.h>
#include <lockstep/base/scoped.h>
#include <lockstep/comm/core/group_state.h>
#include <lockstep/comm/mpi/calls.h>
#include <lockstep/comm/mpi/report_failure.h>
#include <lockstep/comm/mpi/world.h>
#include <lockstep/comm/watchdog/verdict.h>

namespace lockstep::detail {
namespace {

/// mpirun kills the job when a rank fails. This is how long the others get to say why.
constexpr Seconds grace_after_failure{1};

struct MpiLifetime {
  std::mutex mutex;
  OwningProcess rank_process;  ///< Read only once `has_joined` is set.
  std::atomic<bool> has_joined = false;
  bool started_mpi = false;
  std::vector<std::shared_ptr<Network>> networks;
  std::shared_ptr<Network> world_network;
  std::optional<Group> world;
};

/// Never destroyed: exit handlers and the groups' threads outlive static objects.
MpiLifetime& lifetime() {
  static Immortal<MpiLifetime> instance;
  return instance.value;
}

/// Tells all peers that this rank has gone, and keeps MPI moving until they have all said the
/// same. A peer that waits for this rank throws; one that computes alone is left to finish. After
/// a verdict there is nothing to tell, and nobody to wait for. Returns whether the wait
/// ended in time.
bool leave_networks(const std::string& how, Seconds patience) {
  std::unique_lock lock(lifetime().mutex);
  std::vector<std::shared_ptr<Network>> networks = lifetime().networks;
  lock.unlock();
  std::erase_if(networks, [](const auto& network) { return network->exiting(); });

  // First, so that the coordinators know it before any peer can act on it.
  watchdog::report_stage(watchdog::Stage::ended, how);
  if (!watchdog::standing_verdict()) {
    for (const auto& network : networks) network->announce_exit(how);
  }
  const bool is_in_time = poll_for(patience, [&] {
    return watchdog::standing_verdict() || std::ranges::all_of(networks, [](const auto& network) {
             return network->peers_exited() == network->size() - 1 && network->notices_are_sent();
           });
  });
  for (const auto& network : networks) network->close();
  return is_in_time;
}

void at_process_exit(int status, void* /*unused*/) {
  if (is_forked_from_rank() || mpi_has_ended()) return;
  std::unique_lock lock(lifetime().mutex);
  const std::optional<Group>& world = lifetime().world;
  const Link* link = world ? &GroupAccess::state(*world).link : nullptr;
  const bool succeeds =
      lifetime().started_mpi && status == 0 && !(link != nullptr && link->has_lost_a_rank());
  const bool is_broken = link != nullptr && link->broken();
  lock.unlock();

  // Ranks that all catch one GroupError and then end together have not failed.
  const bool all_have_left =
      leave_networks(fmt::format("has exited with status {}", status),
                     succeeds && !is_broken ? Seconds::max() : grace_after_failure);
  const bool finalize = succeeds && all_have_left;
  watchdog::report_stage(finalize ? watchdog::Stage::finalizing : watchdog::Stage::parted);
  if (finalize && !watchdog::standing_verdict()) MPI_Finalize();
}

int at_mpi_finalize(MPI_Comm /*self*/, int /*key*/, void* /*value*/, void* /*state*/) {
  if (is_forked_from_rank()) return MPI_SUCCESS;
  leave_networks("has called MPI_Finalize", Seconds::max());
  watchdog::report_stage(watchdog::Stage::parted);
  return MPI_SUCCESS;
}

void watch_for_the_end() {
  on_exit(at_process_exit, nullptr);
  // MPI_Finalize begins by deleting the attributes of MPI_COMM_SELF, while all of MPI still works.
  int key = MPI_KEYVAL_INVALID;
  MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, at_mpi_finalize, &key, nullptr);
  MPI_Comm_set_attr(MPI_COMM_SELF, key, nullptr);
  MPI_Comm_free_keyval(&key);
}

/// It changes the environment, so it comes before the watchdog starts gRPC's threads.
void become_rank() {
  lifetime().rank_process = {};
  lifetime().has_joined = true;
  claim_launcher_rank();
  report_uncaught_exceptions();
}

void open_world_network() {
  const bool start = !mpi_has_started();
  if (start) {
    int level = MPI_THREAD_SINGLE;
    check_mpi("MPI_Init_thread", MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &level));
  }
  auto network = open_network(MPI_COMM_WORLD);
  const std::scoped_lock lock(lifetime().mutex);
  lifetime().started_mpi = start;
  lifetime().world_network = std::move(network);
}

}  // namespace

bool mpi_has_started() {
  int started = 0;
  MPI_Initialized(&started);
  return started != 0;
}

bool mpi_has_ended() {
  int ended = 0;
  MPI_Finalized(&ended);
  return ended != 0;
}

bool is_forked_from_rank() {
  return lifetime().has_joined && !lifetime().rank_process.is_this_one();
}

std::shared_ptr<Network> world_network() {
  static std::once_flag opened;
  std::call_once(opened, open_world_network);
  return world_network_if_open();
}

std::shared_ptr<Network> world_network_if_open() {
  const std::scoped_lock lock(lifetime().mutex);
  return lifetime().world_network;
}

std::shared_ptr<Network> open_network(MPI_Comm communicator) {
  if (mpi_has_ended()) fail("Group: MPI_Finalize has been called");
  if (is_forked_from_rank()) fail("Group: a child of fork() cannot use its parent's MPI");
  static std::once_flag joined;
  std::call_once(joined, become_rank);
  auto network = std::make_shared<Network>(communicator);
  const std::scoped_lock lock(lifetime().mutex);
  if (lifetime().networks.empty()) {
    watch_for_the_end();
    const Topology& topology = network->topology();
    const int fair_share = topology.local_cores / topology.local_size;
    set_default_num_threads(std::max(1, std::min(allowed_cores(), fair_share)));
  }
  lifetime().networks.push_back(network);
  return network;
}

void finalize_only_if_unbroken(const Group& world) {
  const std::scoped_lock lock(lifetime().mutex);
  lifetime().world = world;
}

}  // namespace lockstep::detail
