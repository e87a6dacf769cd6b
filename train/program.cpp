#include <exception>
#include <iostream>

#include <lockstep/array/random.h>
#include <lockstep/array/threads.h>
#include <lockstep/base/launcher_environment.h>
#include <lockstep/base/limits.h>
#include <lockstep/comm/mpi/report_failure.h>
#include <lockstep/train/cli/flags.h>
#include <lockstep/train/program.h>
#include <lockstep/train/state/stop.h>

namespace lockstep::train {
namespace {

std::vector<FlagPath> paths_of(const std::vector<Flag>& flags) {
  std::vector<FlagPath> paths;
  for (const Flag& flag : flags) {
    if (const auto* path = std::get_if<std::filesystem::path*>(&flag.variable)) {
      paths.push_back({flag.name, **path});
    }
  }
  return paths;
}

}  // namespace

int run_program(int argc, const char* const* argv, const Program& program) {
  int code_on_failure = 2;
  try {
    const auto parsed =
        detail::parse_flags(argc, argv, program.description, program.defaults, program.flags);
    if (const auto* help = std::get_if<detail::Help>(&parsed)) {
      if (detail::launcher_rank().value_or(0) == 0) std::cout << help->text;
      return 0;
    }
    code_on_failure = 1;
    const auto& options = std::get<Options>(parsed);
    require_separate_files(options, paths_of(program.flags));
    manual_seed(options.seed);
    if (options.threads) set_num_threads(*options.threads);
    program.body(options);
    return 0;
  } catch (const Stopped& stopped) {
    detail::report_failure(stopped.what());
    return Stopped::exit_code;
  } catch (const std::bad_alloc&) {
    detail::report_failure("out of memory" + detail::note_on_address_space());
    return code_on_failure;
  } catch (const std::exception& error) {
    detail::report_failure(error.what());
    return code_on_failure;
  }
}

}  // namespace lockstep::train
