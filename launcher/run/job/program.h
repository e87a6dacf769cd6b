// From the words after the flags of `lockstep run` to the command of a rank.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <lockstep/array/error.h>

namespace lockstep::launcher {

struct CannotRun : Error {
  CannotRun(int exit_code, const std::string& message) : Error(message), code(exit_code) {}
  int code;
};

/// What the first word names. By default a file that ends in .py is a script for Python.
enum class ProgramKind : std::uint8_t { by_name, executable, python_script, python_module };

struct Program {
  std::vector<std::string> words;  ///< The path of an executable, and then its arguments.
  bool is_python = false;
};

Program locate_program(std::vector<std::string> words, ProgramKind);
/// The GPUs that the program's own runtime would find.
int count_gpus(const Program&);

}  // namespace lockstep::launcher
