#include <CLI/CLI.hpp>
#include <unistd.h>

#include <cerrno>
#include <memory>
#include <string>
#include <system_error>
#include <vector>

#include <lockstep/base/fail.h>
#include <lockstep/base/launcher_environment.h>
#include <lockstep/launcher/bench/allreduce.h>
#include <lockstep/launcher/commands.h>
#include <lockstep/launcher/run/system/processes.h>

namespace lockstep::launcher {
namespace {

struct BenchFlags {
  AllreduceBench bench;
  int ranks = 2;
};

/// Replaces this process with a job whose ranks run the benchmark.
[[noreturn]] void become_bench_job(const BenchFlags& flags) {
  const std::string self = own_program();
  std::vector<std::string> words{self, "run", "--no-labels", "-n", std::to_string(flags.ranks)};
  words.insert(words.end(), {self, "bench", "allreduce"});
  words.push_back(fmt::format("--min-bytes={}", flags.bench.min_bytes));
  words.push_back(fmt::format("--max-bytes={}", flags.bench.max_bytes));
  if (flags.bench.json) words.emplace_back("--json");
  std::vector<char*> arguments(words.size() + 1);
  std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });
  execv(self.c_str(), arguments.data());
  detail::fail("bench: cannot run {}: {}", self, std::generic_category().message(errno));
}

int run_bench(const BenchFlags& flags) {
  if (flags.bench.min_bytes > flags.bench.max_bytes) {
    detail::fail("bench: --min-bytes {} is more than --max-bytes {}", flags.bench.min_bytes,
                 flags.bench.max_bytes);
  }
  if (!detail::launcher_rank()) become_bench_job(flags);
  run_allreduce_bench(flags.bench);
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
  command->add_option("--min-bytes", flags->bench.min_bytes, "The first size")->check(sizes);
  command->add_option("--max-bytes", flags->bench.max_bytes, "Sizes double up to this")
      ->check(sizes);
  command->add_flag("--json", flags->bench.json, "Print JSON, not a table");
  command->callback([flags, &action] { action = [flags] { return run_bench(*flags); }; });
}

}  // namespace lockstep::launcher
