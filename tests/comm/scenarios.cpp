// Whole programs, for what only shows in how a process starts and ends. jobs_test.sh judges them.

#include <fmt/core.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <future>
#include <map>
#include <string>
#include <thread>

#include <lockstep/array/backend/backend.h>
#include <lockstep/base/environment.h>
#include <lockstep/base/launcher_environment.h>
#include <lockstep/comm/mpi.h>
#include <lockstep/comm/mpi/report_failure.h>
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

void catch_a_mismatch() {
  const Group world = Group::world();
  try {
    world.all_reduce(Array::zeros({1 + world.rank()}));
  } catch (const GroupError&) {
    std::puts("caught");
  }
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

struct Ones : train::Dataset {
  std::int64_t size() const override { return 64; }
  train::Batch batch(std::span<const std::int64_t> indices) const override {
    return {ones({std::ssize(indices), 1}), {}, std::ssize(indices)};
  }
};

/// Blocks a thread until the parent opens it, which it does only once its child has ended.
class Gate {
 public:
  void pass() const { opened_.wait(); }
  void open() { opening_.set_value(); }

 private:
  std::promise<void> opening_;
  std::shared_future<void> opened_ = opening_.get_future();
};

/// In mid-run each rank forks children that unwind the whole stack: one returns, and the others
/// throw because they use what belongs to the parent.
void fork_in_mid_run() {
  const Group world = Group::world();
  nn::Linear model(1, 1);
  DistributedDataParallel ddp(model, world.duplicate());
  const Group side = world.duplicate();
  train::Loader loader(std::make_shared<Ones>(), {.batch_size = 4});
  train::SavedState saved(*detail::environment_text("STATES"));
  const Tensor ballast = zeros({1 << 20});  // So that a save is likely to be under way at the fork.
  saved.add("ballast", ballast);
  saved.resume();
  const std::array<std::function<void()>, 3> deeds{[] {}, [&] { world.barrier(); },
                                                   [&] { loader.load(9); }};
  for (std::int64_t step = 0; step < std::ssize(deeds); ++step) {
    model.forward(loader.load(step).inputs).sum().backward();
    saved.save(step);
    const auto gate = std::make_shared<Gate>();
    detail::backend_of(Device("cpu:0")).stream()->enqueue([gate] { gate->pass(); });
    const Work work = side.submit([gate] { gate->pass(); });
    const pid_t child = fork();
    if (child == 0) return deeds.at(step)();
    int status = 0;
    waitpid(child, &status, 0);
    fmt::print("child {} ended with {}\n", step, WIFEXITED(status) ? WEXITSTATUS(status) : -1);
    gate->open();
    work.wait();
    print_sum(side, Array::empty({1}));
  }
  saved.save(9);
  saved.wait();
}

/// Each rank runs the command in the variable COMMAND, and then goes on with the job.
void start_program() {
  const Group world = Group::world();
  // NOLINTNEXTLINE(cert-env33-c,concurrency-mt-unsafe): users do.
  const int status = std::system(detail::environment_text("COMMAND")->c_str());
  fmt::print("the program ended with {}\n", WEXITSTATUS(status));
  print_sum(world, Array::empty({1}));
}

void wrap_mpi_world() {
  MPI_Init(nullptr, nullptr);
  print_sum(from_mpi(MPI_COMM_WORLD), Array::empty({1}));
  MPI_Finalize();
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
      {"fork_in_mid_run", fork_in_mid_run},
      {"start_program", start_program},
      {"wrap_mpi_world", wrap_mpi_world},
      {"stall_at_the_end_of_a_chain", stall_at_the_end_of_a_chain},
      {"catch_a_mismatch", catch_a_mismatch},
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
