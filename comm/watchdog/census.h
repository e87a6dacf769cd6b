// Until MPI has started, ranks cannot talk. But those of one machine can see each other in /proc.
#pragma once

#include <map>

#include <lockstep/array/files/file.h>

namespace lockstep::detail::watchdog {

enum class Mark { starting, section, verdict };

/// Shows in a census for as long as it is open. Nothing is left of it when a process dies.
[[nodiscard]] Descriptor put_up(Mark);

struct Sighting {
  int pid = 0;
  bool is_stopped = false;
  bool is_loading = false;  ///< It wants to run, and has hardly had the chance yet.
  bool is_starting = false;
  bool is_in_section = false;
  bool has_given_verdict = false;
};

/// The ranks that this process's launcher has started on this machine, itself included.
std::map<int, Sighting> take_census();

}  // namespace lockstep::detail::watchdog
