// Whole programs, for what only shows in how a process starts and ends. jobs_test.sh judges them.

#include <fmt/core.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <string>
#include <thread>

#include <lockstep/array/process.h>
#include <lockstep/comm/failure.h>
#include <lockstep/comm/mpi.h>
#include <lockstep/lockstep.h>

namespace lockstep {
namespace {

using namespace std::chrono_literals;

void print_sum(const Group& group, const Array& array) {
  array.fill_(group.rank() + 1);
  group.all_reduce_async(array).wait();
  fmt::print("sum {} of {} ranks\n", array.select(0, -1).item<int>(), group.size());
}

void sum() {
  const Group world = Group::world();
  print_sum(world, world.duplicate().allocate_shared({3}));
  int started = 0;
  MPI_Initialized(&started);
  fmt::print("mpi {}, threads {}\n", started, num_threads());
}

void sum_large_arrays() {
  const Group world = Group::world();
  for (const Group& group : {world, world.duplicate()}) {
    print_sum(group, group.allocate_shared({8 << 20}));
  }
}

/// The program starts and ends MPI, and its handles outlive both.
void be_a_guest(int thread_level) {
  int granted = 0;
  MPI_Init_thread(nullptr, nullptr, thread_level, &granted);
  const Group world = Group::world();
  MPI_Comm half = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, world.rank() % 2, 0, &half);
  const Group group = from_mpi(half);

  // This would swallow any message of the library's that strayed onto the program's communicator.
  int mail = 0;
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Irecv(&mail, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, half, &request);
  const Array array = group.allocate_shared({5});
  print_sum(group, array);
  const int letter = 42;
  MPI_Send(&letter, 1, MPI_INT, group.rank(), 0, half);
  MPI_Wait(&request, MPI_STATUS_IGNORE);
  MPI_Comm_free(&half);
  MPI_Finalize();
  fmt::print("mail {}\n", mail);
}

void finalize_early() {
  MPI_Init(nullptr, nullptr);
  const Group world = Group::world();
  try {
    if (world.rank() == 0) world.barrier();
  } catch (const GroupError& error) {
    fmt::print("{}\n", error.what());
  }
  MPI_Finalize();
}

void exit_early() {
  const Group group = Group::world().duplicate();
  if (group.rank() == 1) std::exit(3);
  group.barrier();
}

void return_early() {
  if (Group::world().rank() != 1) Group::world().barrier();
}

void finish_alone() {
  Group::world().barrier();
  if (Group::world().rank() != 0) return;
  std::this_thread::sleep_for(1500ms);
  fmt::print("finished alone\n");
}

void stall() {
  if (Group::world().rank() == 1) std::this_thread::sleep_for(60s);
  Group::world().barrier();
}

/// Rank 0 waits for rank 1, which waits for rank 2.
void stall_at_the_end_of_a_chain() {
  const Group world = Group::world();
  const Group lower = world.split(world.rank() == 2 ? 1 : 0);
  const Group upper = world.split(world.rank() == 0 ? 0 : 1);
  if (world.rank() == 2) std::this_thread::sleep_for(60s);
  upper.barrier();
  lower.barrier();
}

void fail_differently() { throw Error(Group::world().rank() == 1 ? "no labels" : "no images"); }

void fail_alone() {
  if (Group::world().rank() == 1) throw Error("no labels");
  std::this_thread::sleep_for(60s);
}

void fail_alone_before_mpi() {
  if (detail::launcher_rank() == 1) throw Error("no labels");
  std::this_thread::sleep_for(60s);
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  using namespace lockstep;  // NOLINT(google-build-using-namespace)
  const std::map<std::string, void (*)()> scenarios{
      {"sum", sum},
      {"sum_large_arrays", sum_large_arrays},
      {"guest_single", [] { be_a_guest(MPI_THREAD_SINGLE); }},
      {"guest_multiple", [] { be_a_guest(MPI_THREAD_MULTIPLE); }},
      {"finalize_early", finalize_early},
      {"exit_early", exit_early},
      {"return_early", return_early},
      {"finish_alone", finish_alone},
      {"stall", stall},
      {"stall_at_the_end_of_a_chain", stall_at_the_end_of_a_chain},
      {"fail_alike", [] { throw Error("bad flag"); }},
      {"fail_differently", fail_differently},
      {"fail_alone", fail_alone},
      {"fail_alone_before_mpi", fail_alone_before_mpi},
  };
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  try {
    scenarios.at(argc == 2 ? argv[1] : "")();
    return EXIT_SUCCESS;
  } catch (const Error& error) {
    detail::report_failure(error.what());
    return EXIT_FAILURE;
  }
}
