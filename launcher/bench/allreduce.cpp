// `lockstep bench allreduce` times sums of float32 beside MPI_Allreduce, and checks their results.

#include <CLI/CLI.hpp>
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <system_error>
#include <vector>

#include <lockstep/array/core/format.h>
#include <lockstep/base/fail.h>
#include <lockstep/base/launcher_environment.h>
#include <lockstep/base/polling.h>
#include <lockstep/comm/core/segments.h>
#include <lockstep/comm/mpi/world.h>
#include <lockstep/launcher/commands.h>
#include <lockstep/launcher/run/system/processes.h>

namespace lockstep::launcher {
namespace {

constexpr int fewest_tries = 5;
constexpr int most_tries = 300;
constexpr double seconds_for_each_size = 0.25;

struct BenchFlags {
  int ranks = 2;
  std::int64_t min_bytes = 4 << 10;
  std::int64_t max_bytes = 64 << 20;
  bool json = false;
};

struct Contender {
  const char* name;
  Array array;
  std::function<void(const Array&)> all_reduce;
  std::vector<double> seconds;
};

/// Medians, in seconds.
struct Timing {
  std::int64_t bytes;
  double shared;
  double ordinary;
  double mpi;
};

std::span<float> values_of(const Array& array) {
  return {array.data<float>(), static_cast<std::size_t>(array.numel())};
}

void all_reduce_by_mpi(const Array& array) { detail::sum_by_mpi_allreduce(values_of(array)); }

/// Small whole numbers, whose sums are exact in any order.
float pattern_at(std::size_t index) { return static_cast<float>(index % 64); }

void check_sums(const Group& world, const Contender& contender) {
  const std::span<const float> sums = values_of(contender.array);
  const auto ranks = static_cast<float>(world.size());
  for (std::size_t i = 0; i < sums.size(); ++i) {
    const float expected = ranks * (pattern_at(i) + ((ranks - 1) / 2));
    if (sums[i] == expected) continue;
    detail::fail("bench allreduce: with {}, element {} of {} is {} on rank {}, and should be {}",
                 contender.name, i, sums.size(), sums[i], world.rank(), expected);
  }
}

/// The time of the slowest rank. Values are written afresh, as gradients are, so that no rank
/// starts with another's in its cache.
double time_once(const Group& world, const Contender& contender) {
  const std::span<float> values = values_of(contender.array);
  const auto rank = static_cast<float>(world.rank());
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = pattern_at(i) + rank;
  world.barrier();
  const detail::Stopwatch stopwatch;
  contender.all_reduce(contender.array);
  double seconds = stopwatch.elapsed().count();
  world.all_reduce(Array::wrap(&seconds, {}, Dtype::float64), ReduceOp::max);
  return seconds;
}

double median_of(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

Timing time_size(const Group& world, std::int64_t bytes) {
  const Shape shape{bytes / 4};
  const auto by_group = [&](const Array& array) { world.all_reduce(array); };
  std::array contenders{Contender{"shared buffers", world.allocate_shared(shape), by_group},
                        Contender{"ordinary memory", Array::empty(shape), by_group},
                        Contender{"MPI_Allreduce", Array::empty(shape), all_reduce_by_mpi}};
  for (const Contender& contender : contenders) {
    time_once(world, contender);  // It pays for page faults and connections.
    check_sums(world, contender);
  }
  double spent = 0;
  for (int tries = 0; tries < fewest_tries || (tries < most_tries && spent < seconds_for_each_size);
       ++tries) {
    for (Contender& contender : contenders) {
      spent += contender.seconds.emplace_back(time_once(world, contender));
    }
  }
  for (const Contender& contender : contenders) check_sums(world, contender);
  const auto& [shared, ordinary, mpi] = contenders;
  return {bytes, median_of(shared.seconds), median_of(ordinary.seconds), median_of(mpi.seconds)};
}

std::string size_in_words(std::int64_t bytes) {
  if (bytes % (1 << 20) == 0) return fmt::format("{} MiB", bytes >> 20);
  return bytes % (1 << 10) == 0 ? fmt::format("{} KiB", bytes >> 10) : fmt::format("{} B", bytes);
}

void print_heading(const Group& world) {
  const int nodes = detail::node_count(world);
  fmt::print("Sums of float32 on {} ranks in {} node{}: median time, and speed beside MPI's\n\n",
             world.size(), nodes, nodes == 1 ? "" : "s");
  fmt::print("{:>8} | {:^26} | {:^26} | {:^19}\n", "", "Shared buffers", "Ordinary memory",
             "MPI_Allreduce");
  fmt::print("{0:>8} | {1:>11} {2:>7} {3:>6} | {1:>11} {2:>7} {3:>6} | {1:>11} {2:>7}\n", "Size",
             "us", "GB/s", "ratio");
}

void print_row(const Timing& row) {
  const auto speed = [&](double seconds) {
    return fmt::format("{:11.1f} {:7.3f}", 1e6 * seconds,
                       static_cast<double>(row.bytes) / seconds / 1e9);
  };
  fmt::print("{:>8} | {} {:5.2f}x | {} {:5.2f}x | {}\n", size_in_words(row.bytes),
             speed(row.shared), row.mpi / row.shared, speed(row.ordinary), row.mpi / row.ordinary,
             speed(row.mpi));
  std::fflush(stdout);
}

void print_json(const Group& world, const std::vector<Timing>& timings) {
  std::vector<std::string> rows;
  rows.reserve(timings.size());
  for (const auto& [bytes, shared, ordinary, mpi] : timings) {
    rows.push_back(fmt::format(
        R"({{"bytes": {}, "shared_us": {:.3f}, "ordinary_us": {:.3f}, "mpi_us": {:.3f}}})", bytes,
        1e6 * shared, 1e6 * ordinary, 1e6 * mpi));
  }
  fmt::print("{{\"ranks\": {}, \"nodes\": {}, \"sizes\": [{}]}}\n", world.size(),
             detail::node_count(world), fmt::join(rows, ", "));
}

/// A collective of the world. Rank 0 prints.
void time_all_sizes(const BenchFlags& flags) {
  const Group world = Group::world();
  const bool prints_table = world.rank() == 0 && !flags.json;
  if (prints_table) print_heading(world);
  std::vector<Timing> timings;
  for (std::int64_t bytes = flags.min_bytes / 4 * 4; bytes <= flags.max_bytes; bytes *= 2) {
    timings.push_back(time_size(world, bytes));
    if (prints_table) print_row(timings.back());
  }
  if (world.rank() == 0 && flags.json) print_json(world, timings);
}

/// Replaces this process with a job whose ranks run the benchmark.
[[noreturn]] void become_bench_job(const BenchFlags& flags) {
  const std::string self = own_program();
  std::vector<std::string> words{self, "run", "--no-labels", "-n", std::to_string(flags.ranks)};
  words.insert(words.end(), {self, "bench", "allreduce"});
  words.push_back(fmt::format("--min-bytes={}", flags.min_bytes));
  words.push_back(fmt::format("--max-bytes={}", flags.max_bytes));
  if (flags.json) words.emplace_back("--json");
  std::vector<char*> arguments(words.size() + 1);
  std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });
  execv(self.c_str(), arguments.data());
  detail::fail("bench: cannot run {}: {}", self, std::generic_category().message(errno));
}

int run_bench(const BenchFlags& flags) {
  if (flags.min_bytes > flags.max_bytes) {
    detail::fail("bench: --min-bytes {} is more than --max-bytes {}", flags.min_bytes,
                 flags.max_bytes);
  }
  if (!detail::launcher_rank()) become_bench_job(flags);
  time_all_sizes(flags);
  return 0;
}

}  // namespace

void add_bench_command(CLI::App& app, Action& action) {
  const auto flags = std::make_shared<BenchFlags>();
  CLI::App* bench = app.add_subcommand("bench", "Measure communication")->require_subcommand(1);
  CLI::App* command = bench->add_subcommand(
      "allreduce", "Time all_reduce beside MPI_Allreduce, here or on the ranks of a launcher");
  command->option_defaults()->always_capture_default();
  command->add_option("-n,--nproc-per-node", flags->ranks, "Ranks to start, if no launcher has")
      ->check(CLI::Range(1, 1 << 16));
  const CLI::Range sizes(4, 1 << 30);
  command->add_option("--min-bytes", flags->min_bytes, "The first size")->check(sizes);
  command->add_option("--max-bytes", flags->max_bytes, "Sizes double up to this")->check(sizes);
  command->add_flag("--json", flags->json, "Print JSON, not a table");
  command->callback([flags, &action] { action = [flags] { return run_bench(*flags); }; });
}

}  // namespace lockstep::launcher
