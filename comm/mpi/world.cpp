// The life of MPI in a process: where a program gets its first group, and how it leaves at exit.

#include <sysexits.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <cstdlib>
#include <mutex>
#include <numeric>
#include <optional>
#include <sstream>
#include <utility>
#include <vector>

#include <lockstep/array/core/kernel_threads.h>
#include <lockstep/base/environment.h>
#include <lockstep/base/fail.h>
#include <lockstep/base/fork.h>
#include <lockstep/base/launcher_environment.h>
#include <lockstep/base/limits.h>
#include <lockstep/base/scoped.h>
#include <lockstep/comm/core/group_state.h>
#include <lockstep/comm/mpi.h>
#include <lockstep/comm/mpi/network.h>
#include <lockstep/comm/mpi/report_failure.h>
#include <lockstep/comm/mpi/thread_level.h>
#include <lockstep/comm/mpi/transport.h>
#include <lockstep/comm/mpi/world.h>
#include <lockstep/comm/watchdog/start_guard.h>
#include <lockstep/comm/watchdog/verdict.h>

namespace lockstep {
namespace detail {
namespace {

/// mpirun kills the job when a rank fails. This is how long the others get to say why.
constexpr Seconds grace_after_failure{1};
/// For MPI's plug-ins and shared memory, and the stacks of its threads and the watchdog's.
constexpr std::uint64_t address_space_to_start = std::uint64_t{256} << 20;

struct MpiLifetime {
  std::mutex mutex;
  OwningProcess rank_process;  ///< Read only once `has_joined` is set.
  std::atomic<bool> has_joined = false;
  bool started_mpi = false;
  std::atomic<bool> makes_all_calls = false;  ///< So lock_mpi() is all that threads need.
  std::vector<std::shared_ptr<Network>> networks;
  std::shared_ptr<Network> world_network;
  /// MPI_Finalize is collective, so if this is broken at exit, it is called only if all ranks exit
  /// together.
  std::optional<Group> world;
};

/// Never destroyed: exit handlers and the groups' threads outlive static objects.
MpiLifetime& lifetime() {
  static Immortal<MpiLifetime> instance;
  return instance.value;
}

bool mpi_has_ended() {
  int ended = 0;
  MPI_Finalized(&ended);
  return ended != 0;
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
    // Each network is polled every time, since other ranks may wait on them in another order.
    const auto ended = std::ranges::count_if(networks, &Network::have_all_exited);
    return ended == std::ssize(networks) || watchdog::standing_verdict();
  });
  for (const auto& network : networks) network->close();
  return is_in_time;
}

void at_process_exit(int status, void* /*unused*/) {
  if (is_forked_from_rank() || mpi_has_ended()) return;
  std::unique_lock lock(lifetime().mutex);
  const std::optional<Group>& world = lifetime().world;
  const Link* link = world ? GroupAccess::state(*world).link.get() : nullptr;
  // EX_TEMPFAIL is how all ranks stop on request. Slurm would kill the slower ones if the first
  // left without MPI_Finalize.
  const bool is_orderly = status == 0 || status == EX_TEMPFAIL;
  const bool succeeds =
      lifetime().started_mpi && is_orderly && !(link != nullptr && link->has_lost_a_rank());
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

/// A network on a communicator of the program's. It lasts as long as MPI does.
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

void open_world_network() {
  const bool start = !mpi_has_started();
  if (start) {
    int level = MPI_THREAD_SINGLE;
    const int wanted = wanted_thread_level();
    // MPICH takes SIGUSR1 for a fault tolerance that is not used here, but that signal asks to
    // stop.
    struct sigaction earlier{};
    sigaction(SIGUSR1, nullptr, &earlier);
    const OnExit restore([&] { sigaction(SIGUSR1, &earlier, nullptr); });
    check_mpi("MPI_Init_thread", MPI_Init_thread(nullptr, nullptr, wanted, &level));
    lifetime().makes_all_calls = wanted == MPI_THREAD_SERIALIZED;
  }
  auto network = open_network(MPI_COMM_WORLD);
  const std::scoped_lock lock(lifetime().mutex);
  lifetime().started_mpi = start;
  lifetime().world_network = std::move(network);
}

bool chooses_mpi_collectives() {
  const std::string choice = environment_text("LOCKSTEP_COLLECTIVES").value_or("tree");
  if (choice != "tree" && choice != "mpi") {
    fail("LOCKSTEP_COLLECTIVES: '{}' is neither tree nor mpi", choice);
  }
  return choice == "mpi";
}

GroupOptions options_from_environment() {
  watchdog::Limits::from_environment();  // A bad value is refused with any number of ranks.
  GroupOptions options;
  options.timeout = environment_number("LOCKSTEP_TIMEOUT").value_or(options.timeout);
  options.share_memory = environment_number("LOCKSTEP_SHARED_MEMORY") != 0;
  options.use_nccl = environment_number("LOCKSTEP_NCCL") != 0;
  options.uses_mpi_collectives = chooses_mpi_collectives();
  if (const auto kib = environment_number("LOCKSTEP_MESSAGE_KIB"); kib >= 1) {
    options.message_bytes = static_cast<std::size_t>(std::min(*kib, 1024.0)) << 10;
  }
  options.check_threads = environment_number("LOCKSTEP_CHECK_THREADS") != 0;
  return options;
}

/// Throws if a launcher's variables speak of other ranks that MPI does not know. Each of them would
/// otherwise train alone, and seem to work.
void refuse_ranks_without_mpi(const char* function) {
  const std::optional<std::string> sign = sign_of_other_ranks();
  if (!sign) return;
  fail(
      "{}: {} says that this process is one of several ranks, but MPI knows of no others; start it "
      "with lockstep run, srun --mpi=pmix or the mpirun of the MPI that Lockstep was built with, "
      "or unset {} to run alone",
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
  require_address_space(address_space_to_start);
  std::optional<watchdog::StartGuard> guard(std::in_place, std::move(members));
  const std::shared_ptr<Network> network = open();
  guard.reset();
  if (network->watch().has_all_ranks) options.timeout = 0;
  return make_group_on(network, network->founding_channel(), options);
}

Group make_world() {
  if (!launcher_rank() && !mpi_has_started()) {
    refuse_ranks_without_mpi("Group::world");
    const GroupOptions options = options_from_environment();
    watchdog::watch_alone();
    return GroupAccess::make(world_of_one(options));
  }
  Group world = start_group({}, world_network);
  if (world.size() == 1) refuse_ranks_without_mpi("Group::world");
  const std::scoped_lock lock(lifetime().mutex);
  lifetime().world = world;
  return world;
}

}  // namespace

bool mpi_has_started() {
  int started = 0;
  MPI_Initialized(&started);
  return started != 0;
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

Group make_subgroup(const ExchangeAmongMembers& exchange) {
  const Group world = Group::world();
  const std::shared_ptr<Network> network = world_network_if_open();
  if (!network) return world.duplicate();
  std::shared_ptr<Channel> channel = network->open_channel();
  std::vector<Address> members;
  for (const std::string& text :
       exchange(fmt::format("{} {} {}", network->rank(), channel->tag, channel->serial))) {
    Address& member = members.emplace_back();
    std::istringstream(text) >> member.rank >> member.tag >> member.serial;
  }
  network->connect(*channel, std::move(members));
  return make_group_on(network, std::move(channel), GroupAccess::state(world).link->options());
}

bool mpi_allows_threads() {
  int level = MPI_THREAD_SINGLE;
  MPI_Query_thread(&level);
  return level >= (lifetime().makes_all_calls ? MPI_THREAD_SERIALIZED : MPI_THREAD_MULTIPLE);
}

std::string mpi_library_version() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
  int length = 0;
  MPI_Get_library_version(text.data(), &length);
  const std::string whole = text.data();
  std::istringstream words(whole.substr(0, whole.find_first_of(",\n")));
  std::string version;
  for (std::string word; words >> word;) {
    if (word != "Version:") version += (version.empty() ? "" : " ") + word;
  }
  return version;
}

bool is_open_mpi() {
#if defined(OPEN_MPI)
  return true;
#else
  return false;
#endif
}

int start_and_end_mpi() {
  int level = MPI_THREAD_SINGLE;
  MPI_Init_thread(nullptr, nullptr, wanted_thread_level(), &level);
  return MPI_Finalize();
}

void sum_by_mpi_allreduce(std::span<float> values) {
  const auto lock = lock_mpi();
  check_mpi("MPI_Allreduce",
            MPI_Allreduce(MPI_IN_PLACE, values.data(), static_cast<int>(values.size()), MPI_FLOAT,
                          MPI_SUM, MPI_COMM_WORLD));
}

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
