// Where a program gets its first group.

#include <mutex>
#include <numeric>
#include <optional>
#include <vector>

#include <lockstep/base/environment.h>
#include <lockstep/base/fail.h>
#include <lockstep/base/launcher_environment.h>
#include <lockstep/base/scoped.h>
#include <lockstep/comm/core/group_state.h>
#include <lockstep/comm/mpi.h>
#include <lockstep/comm/mpi/world.h>
#include <lockstep/comm/watchdog/start_guard.h>

namespace lockstep {
namespace detail {
namespace {

GroupOptions options_from_environment() {
  watchdog::Limits::from_environment();  // A bad value is refused with any number of ranks.
  GroupOptions options;
  options.timeout = environment_number("LOCKSTEP_TIMEOUT").value_or(options.timeout);
  options.share_memory = environment_number("LOCKSTEP_SHARED_MEMORY") != 0;
  options.use_nccl = environment_number("LOCKSTEP_NCCL") != 0;
  options.check_threads = environment_number("LOCKSTEP_CHECK_THREADS") != 0;
  return options;
}

/// For a process that MPI takes to be alone. Otherwise each would train alone, and seem to work.
void refuse_ranks_without_mpi(const char* function) {
  const std::optional<std::string> sign = sign_of_other_ranks();
  if (!sign) return;
  fail(
      "{}: {} says that this process is one of several ranks, but MPI knows of no others; start it "
      "with lockstep run, srun --mpi=pmix or the mpirun of the MPI that Lockstep was built with, "
      "or "
      "unset {} to run alone",
      function, *sign, sign->substr(0, sign->find('=')));
}

std::vector<int> ranks_in_world(MPI_Comm communicator) {
  int size = 0;
  MPI_Comm_size(communicator, &size);
  std::vector<int> own(size);
  std::iota(own.begin(), own.end(), 0);
  std::vector<int> in_world(size);
  MPI_Group members = MPI_GROUP_NULL;
  MPI_Group world = MPI_GROUP_NULL;
  MPI_Comm_group(communicator, &members);
  MPI_Comm_group(MPI_COMM_WORLD, &world);
  MPI_Group_translate_ranks(members, size, own.data(), world, in_world.data());
  MPI_Group_free(&members);
  MPI_Group_free(&world);
  return in_world;
}

/// `open` blocks until all `members` have called it.
Group start_group(std::vector<int> members, const std::function<std::shared_ptr<Network>()>& open) {
  GroupOptions options = options_from_environment();
  std::optional<watchdog::StartGuard> guard(std::in_place, std::move(members));
  const std::shared_ptr<Network> network = open();
  guard.reset();
  if (network->watch().job != 0) options.timeout = 0;
  return found_group(network, options);
}

Group make_world() {
  if (!launcher_rank() && !mpi_has_started()) {
    refuse_ranks_without_mpi("Group::world");
    const GroupOptions options = options_from_environment();
    watchdog::watch_alone();
    return GroupAccess::make({.options = options});
  }
  Group world = start_group({}, world_network);
  if (world.size() == 1) refuse_ranks_without_mpi("Group::world");
  finalize_only_if_unbroken(world);
  return world;
}

}  // namespace
}  // namespace detail

Group Group::world() {
  static std::mutex mutex;
  static detail::Immortal<std::optional<Group>> world;
  const std::scoped_lock lock(mutex);
  if (!world.value) world.value = detail::make_world();
  return *world.value;
}

Group from_mpi(MPI_Comm communicator) {
  if (!detail::mpi_has_started()) detail::fail("from_mpi: call MPI_Init first");
  if (communicator == MPI_COMM_NULL) detail::fail("from_mpi: the communicator is MPI_COMM_NULL");
  if (detail::mpi_has_ended()) detail::fail("from_mpi: MPI_Finalize has been called");
  int is_inter = 0;
  MPI_Comm_test_inter(communicator, &is_inter);
  if (is_inter != 0) detail::fail("from_mpi: the communicator is an intercommunicator");
  const std::vector<int> members = detail::ranks_in_world(communicator);
  if (communicator == MPI_COMM_WORLD && members.size() == 1) {
    detail::refuse_ranks_without_mpi("from_mpi");
  }
  return detail::start_group(members, [&] { return detail::open_network(communicator); });
}

}  // namespace lockstep
