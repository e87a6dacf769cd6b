// A small training job in which something befalls one rank. Its arguments are NAME=VALUE:
//
//   fault    die, freeze, stall, leave, return, throw, abort, barrier, nap, section, fork, system,
//            await or none
//   place    start, between, backward, before_saving, saving or shutdown
//   culprit  the rank
//   steps    how many to take; the fault comes in step 3
//   seconds  the length of a nap, a section or the way out of `return`
//   section  its name
//   drag     the milliseconds by which the culprit is slower in every step
//   caught   what follows a GroupError: report, hang, linger or succeed. With nothing, no Error is
//            caught
//   policy   default, or own: it sets a failure handler
//   mpi      library, or program: it starts MPI itself, with one thread
//   command  what the fault `system` runs, or the file that `await` waits for
//   folder   for the saved state

#include <fmt/core.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <map>
#include <string>
#include <thread>

#include <lockstep/base/environment.h>
#include <lockstep/base/launcher_environment.h>
#include <lockstep/comm/mpi.h>
#include <lockstep/comm/mpi/report_failure.h>
#include <lockstep/comm/watchdog/process_scan.h>
#include <lockstep/lockstep.h>

namespace {

using namespace lockstep;
using Seconds = std::chrono::duration<double>;

constexpr int step_of_fault = 3;
constexpr Seconds for_ever{3600};

std::map<std::string, std::string> settings{
    {"fault", "none"},  {"place", "between"},     {"culprit", "0"}, {"steps", "6"},
    {"seconds", "0"},   {"section", "long work"}, {"drag", "0"},    {"caught", "report"},
    {"mpi", "library"}, {"folder", ""},           {"command", ""},  {"policy", "default"}};

double number(const char* name) { return std::stod(settings.at(name)); }
bool is_culprit() { return detail::launcher_rank().value_or(0) == number("culprit"); }

struct Leave {
  int code = EXIT_SUCCESS;
};

/// Takes its time to be destroyed, as a saved state that is still being written does.
struct SlowToLeave {
  ~SlowToLeave() {
    if (settings["fault"] == "return") std::this_thread::sleep_for(Seconds(number("seconds")));
  }
};

void fork_child() {
  const pid_t child = fork();
  if (child == 0) {
    const Section section("child");
    std::exit(7);
  }
  int status = 0;
  waitpid(child, &status, 0);
  fmt::print("the child's status is {}\n", WEXITSTATUS(status));
}

// mpirun may not say who died while it was still starting the others.
void wait_until_the_others_start_mpi() {
  const double others = detail::environment_number("OMPI_COMM_WORLD_LOCAL_SIZE")
                            .value_or(detail::environment_number("MPI_LOCALNRANKS").value_or(1)) -
                        1;
  const auto is_starting = [](const auto& seen) { return seen.second.is_starting; };
  while (std::ranges::count_if(detail::watchdog::scan_ranks(), is_starting) < std::lround(others)) {
    std::this_thread::sleep_for(Seconds(0.01));
  }
}

void strike(const std::string& place) {
  if (place != settings["place"] || !is_culprit()) return;
  const std::string fault = settings["fault"];
  if (fault == "die" && place == "start") wait_until_the_others_start_mpi();
  const Seconds now = std::chrono::steady_clock::now().time_since_epoch();
  fmt::print("struck pid {} at {}\n", getpid(), now.count());
  if (fault == "die") std::raise(SIGKILL);
  if (fault == "freeze") std::raise(SIGSTOP);
  if (fault == "stall") std::this_thread::sleep_for(for_ever);
  if (fault == "leave" && place == "between") throw Leave();
  if (fault == "leave") std::exit(0);
  if (fault == "throw") throw Error("the sky has fallen");
  if (fault == "return") throw Leave{3};
  if (fault == "abort") {
    fmt::print(stderr, "an assertion has failed\n");
    std::abort();
  }
  if (fault == "system") {
    // NOLINTNEXTLINE(cert-env33-c,concurrency-mt-unsafe): users do.
    fmt::print("the command's status is {}\n", std::system(settings["command"].c_str()));
  }
  if (fault == "await") {
    while (!std::filesystem::exists(settings["command"]))
      std::this_thread::sleep_for(Seconds(0.01));
  }
  if (fault == "barrier") Group::world().barrier();
  if (fault == "fork") fork_child();
  if (fault == "nap") std::this_thread::sleep_for(Seconds(number("seconds")));
  if (fault == "section") {
    const Section section(settings["section"]);
    std::this_thread::sleep_for(Seconds(number("seconds")));
  }
}

struct Net : nn::Module {
  nn::Linear& first = add<nn::Linear>("first", 8, 8);
  nn::Linear& second = add<nn::Linear>("second", 8, 8);
};

/// It is asked for its state in the middle of a save.
struct Tripwire {
  train::StateDict state_dict() const {
    if (is_armed) strike("saving");
    return {{"nothing", Array::zeros({1})}};
  }
  void load_state_dict(const train::StateDict& /*state*/) {}

  bool is_armed = false;
};

std::vector<float> weights_of(Net& net) {
  return Array(net.second.parameters()[0].detach()).to_vector<float>();
}

void take_step(Net& net, optim::Optimizer& optimizer, bool is_fateful) {
  const Tensor hidden = net.first.forward(randn({4, 8}));
  const auto hook = hidden.register_hook([&](const Tensor& gradient) {
    if (is_fateful) strike("backward");
    return gradient;
  });
  const std::vector<float> before = weights_of(net);
  optimizer.zero_grad();
  try {
    net.second.forward(hidden).pow(2).mean().backward();
  } catch (const GroupError&) {
    fmt::print("the weights are {}\n", weights_of(net) == before ? "unchanged" : "changed");
    throw;
  }
  optimizer.step();
}

void train_on(const Group& group) {
  Net net;
  DistributedDataParallel ddp(net, group, {.bucket_bytes = 64});
  optim::Sgd optimizer(net.parameters(), {.lr = 0.01});
  Tripwire tripwire;
  train::SavedState saved(settings["folder"], {}, group);
  saved.add("tripwire", tripwire);
  saved.resume();

  const auto steps = static_cast<std::int64_t>(number("steps"));
  for (std::int64_t step = 0; step < steps; ++step) {
    if (step == step_of_fault) strike("between");
    if (is_culprit()) std::this_thread::sleep_for(Seconds(number("drag") / 1000));
    take_step(net, optimizer, step == step_of_fault);
    if (step == step_of_fault) {
      tripwire.is_armed = true;
      strike("before_saving");
      saved.save(step);
    }
    if (step == steps / 5 || step + 1 == steps) {
      fmt::print("rank {} peaks at {} KiB\n", group.rank(), detail::peak_rss_kib());
    }
  }
  saved.wait();
}

void live() {
  const bool owns_mpi = settings["mpi"] == "program";
  if (owns_mpi) MPI_Init(nullptr, nullptr);
  strike("start");
  const Group group = owns_mpi ? from_mpi(MPI_COMM_WORLD) : Group::world();
  const SlowToLeave lingering;
  train_on(group);
  strike("shutdown");
  if (owns_mpi) MPI_Finalize();
}

void set_own_policy() {
  set_failure_handler([](const JobFailure& failure) {
    fmt::print("handling rank {}, kind {}: {}\n", failure.rank, static_cast<int>(failure.kind),
               failure.text);
  });
}

int live_until_leaving() {
  try {
    live();
  } catch (const Leave& leave) {
    return leave.code;
  }
  return EXIT_SUCCESS;
}

}  // namespace

int main(int argc, char** argv) {
  for (const std::string argument : std::span(argv + 1, argc - 1)) {
    const std::size_t equals = argument.find('=');
    settings.at(argument.substr(0, equals)) = argument.substr(equals + 1);
  }
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  if (settings["policy"] == "own") set_own_policy();
  // This runs after the library's own exit handlers, since it is registered before them.
  if (settings["caught"] == "linger") std::atexit([] { std::puts("exited in order"); });
  if (settings["caught"] == "nothing") return live_until_leaving();
  try {
    return live_until_leaving();
  } catch (const Error& error) {
    if (settings["caught"] == "report") {
      detail::report_failure(error.what());
      return EXIT_FAILURE;
    }
    fmt::print("caught {}\n", error.what());
    if (settings["caught"] == "hang") std::this_thread::sleep_for(for_ever);
    if (settings["caught"] == "linger") std::this_thread::sleep_for(Seconds(3));
  }
  return EXIT_SUCCESS;
}
