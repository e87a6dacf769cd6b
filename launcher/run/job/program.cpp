#include <fmt/core.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>

#include <lockstep/array/gpu.h>
#include <lockstep/base/environment.h>
#include <lockstep/base/fail.h>
#include <lockstep/base/scoped.h>
#include <lockstep/launcher/run/job/launcher.h>
#include <lockstep/launcher/run/job/program.h>
#include <lockstep/launcher/run/system/processes.h>
#include <lockstep/launcher/run/system/scratch.h>

namespace lockstep::launcher {
namespace {

std::optional<std::filesystem::path> find_here_too(const std::string& name) {
  const auto path = find_program(name);
  return path ? path : find_program("./" + name);  // As mpirun does.
}

std::string locate_executable(const std::string& name) {
  const auto path = find_here_too(name);
  if (!path || name.empty()) {
    throw CannotRun(exit_code::not_found, fmt::format("the program '{}' was not found", name));
  }
  if (std::filesystem::is_directory(*path) || access(path->c_str(), X_OK) != 0) {
    throw CannotRun(exit_code::not_runnable, fmt::format("'{}' is not an executable file", name));
  }
  return *path;
}

std::string locate_python() {
  const char* usual = find_program("python") ? "python" : "python3";
  return locate_executable(detail::environment_text("PYTHON_EXEC").value_or(usual));
}

bool names_its_interpreter(const std::string& name) {
  const auto path = find_here_too(name);
  std::string first_line;
  if (path && access(path->c_str(), X_OK) == 0) std::getline(std::ifstream(*path), first_line);
  return first_line.starts_with("#!");
}

}  // namespace

Program locate_program(std::vector<std::string> words, ProgramKind kind) {
  if (!words.empty() && words.front() == "--") {
    words.erase(words.begin());
  } else if (!words.empty() && words.front().starts_with('-')) {
    detail::fail("there is no flag {}; see lockstep run --help", words.front());
  }
  if (words.empty()) detail::fail("name a program, as in: lockstep run -n 2 ./train");
  const std::string name = words.front();
  if (kind == ProgramKind::by_name) {
    const bool is_script = name.ends_with(".py") && !names_its_interpreter(name);
    kind = is_script ? ProgramKind::python_script : ProgramKind::executable;
  }
  if (kind == ProgramKind::executable) {
    words.front() = locate_executable(name);
    const bool is_python = name.ends_with(".py") ||
                           std::filesystem::path(name).filename().string().starts_with("python");
    return {std::move(words), is_python};
  }
  if (kind == ProgramKind::python_script && !std::filesystem::exists(name)) {
    throw CannotRun(exit_code::not_found, fmt::format("the script '{}' was not found", name));
  }
  words.insert(words.begin(),
               {locate_python(), "-u", kind == ProgramKind::python_module ? "-m" : "--"});
  return {std::move(words), true};
}

int count_gpus(const Program& program) {
  const int gpus = cuda_device_count();
  if (gpus > 0 || !program.is_python) return gpus;
  // The wheel has no CUDA of its own.
  const Command ask{{locate_python(), "-c", "import torch; print(torch.cuda.device_count())"},
                    current_environment()};
  const Scratch scratch;
  scratch.create();
  const detail::OnExit remove([&] { scratch.remove(); });
  return static_cast<int>(
      std::strtol(output_of(ask, scratch.folder() / "gpus").c_str(), nullptr, 10));
}

}  // namespace lockstep::launcher
