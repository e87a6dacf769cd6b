// Where a program gets its first group.

#include <mutex>
#include <optional>

#include <lockstep/array/fail.h>
#include <lockstep/array/process.h>
#include <lockstep/array/scoped.h>
#include <lockstep/comm/group_state.h>
#include <lockstep/comm/mpi.h>
#include <lockstep/comm/mpi_lifetime.h>

namespace lockstep {
namespace detail {
namespace {

GroupOptions options_from_environment() {
  GroupOptions options;
  options.timeout = environment_number("LOCKSTEP_TIMEOUT").value_or(options.timeout);
  options.share_memory = environment_number("LOCKSTEP_SHARED_MEMORY") != 0;
  options.use_nccl = environment_number("LOCKSTEP_NCCL") != 0;
  return options;
}

/// Otherwise each process would train alone, and look as if it worked. SLURM_NTASKS says nothing
/// here, since the one process of a batch script has it too.
void refuse_ranks_without_mpi() {
  const auto refuse_above = [](double limit, const char* name) {
    if (const double value = environment_number(name).value_or(0); value > limit) {
      fail(
          "Group::world: {}={} says that this process is one of several ranks, but MPI knows of no "
          "others; start it with mpirun or srun --mpi=pmix, or unset {} to run alone",
          name, value, name);
    }
  };
  refuse_above(1, "WORLD_SIZE");
  refuse_above(0, "RANK");
  refuse_above(1, "SLURM_STEP_NUM_TASKS");
  refuse_above(0, "SLURM_PROCID");
}

Group make_world() {
  const GroupOptions options = options_from_environment();
  if (!launcher_rank() && !mpi_has_started()) {
    refuse_ranks_without_mpi();
    return GroupAccess::make({.options = options});
  }
  const std::shared_ptr<Network> network = world_network();
  if (network->size() == 1) refuse_ranks_without_mpi();
  Group world = found_group(network, options);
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
  const detail::GroupOptions options = detail::options_from_environment();
  return detail::found_group(detail::open_network(communicator), options);
}

}  // namespace lockstep
