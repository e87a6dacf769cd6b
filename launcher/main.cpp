#include <CLI/CLI.hpp>
#include <fmt/core.h>

#include <exception>

#include <lockstep/array/version.h>
#include <lockstep/launcher/commands.h>

namespace lockstep::launcher {
namespace {

constexpr int bad_usage = 2;

int dispatch(int argc, char** argv) {
  CLI::App app("Starts, watches and checks distributed training jobs.", "lockstep");
  app.set_version_flag("--version", fmt::format("lockstep {}", version()));
  Action action;
  add_doctor_command(app, action);
  add_run_command(app, action);
  add_status_command(app, action);
  add_bench_command(app, action);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : bad_usage;
  }
  if (action) return action();
  fmt::print(stderr, "{}", app.help());
  return bad_usage;
}

}  // namespace
}  // namespace lockstep::launcher

int main(int argc, char** argv) {
  try {
    return lockstep::launcher::dispatch(argc, argv);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "lockstep: %s\n", error.what());
    return 1;
  }
}
