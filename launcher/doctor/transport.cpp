// That an MPI lists a transport does not mean that it uses it: a file of parameters, the thread
// level or a missing driver may each rule it out. So this starts MPI as a rank would, and reads
// what it says that it has selected.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <regex>
#include <set>

#include <lockstep/comm/mpi/world.h>
#include <lockstep/launcher/doctor/doctor.h>
#include <lockstep/launcher/run/job/mpi_launcher.h>

namespace lockstep::launcher::doctor {
namespace {

struct SelectedTransport {
  std::string layer;  ///< As in "UCX".
  std::set<std::string> kinds;
};

/// The first group of each match of `pattern`, but for the transports that stay on one machine.
std::set<std::string> remote_kinds(const std::string& text, const char* pattern) {
  std::set<std::string> kinds;
  const std::regex expression(pattern);
  for (std::sregex_iterator match(text.begin(), text.end(), expression), end; match != end;
       ++match) {
    kinds.insert((*match)[1]);
  }
  for (const char* local :
       {"self", "vader", "sm", "smcuda", "posix", "sysv", "cma", "knem", "xpmem"}) {
    kinds.erase(local);
  }
  return kinds;
}

SelectedTransport selected_in(const std::string& log) {
  if (const auto kinds = remote_kinds(log, R"(created interface\[\d+\]=\S+ using (\w+)/)");
      !kinds.empty() &&
      (!detail::is_open_mpi() || log.find("component ucx selected") != log.npos)) {
    return {"UCX", kinds};
  }
  if (!detail::is_open_mpi()) return {"libfabric", remote_kinds(log, R"(provider: (\w+))")};
  if (log.find("component cm selected") != log.npos) {
    return {"Open MPI's cm", remote_kinds(log, R"(mtl\) Selected component \[(\w+)\])")};
  }
  return {"Open MPI's ob1",
          remote_kinds(log, R"(select: init of component (\w+) returned success)")};
}

bool is_sockets(const std::string& kind) {
  return kind == "tcp" || kind == "sockets" || kind == "udp" || kind == "net";
}

}  // namespace

Finding check_transport(const Scratch& scratch) {
  Environment variables = variables_without_mpirun(current_environment());
  for (const char* framework : {"pml", "btl", "mtl"}) {
    variables[fmt::format("OMPI_MCA_{}_base_verbose", framework)] = "10";
  }
  variables["UCX_LOG_LEVEL"] = "debug";
  variables["MPIR_CVAR_DEBUG_SUMMARY"] = "1";
  const Command start{{"/bin/sh", "-c", R"(exec "$0" doctor --start-mpi 2>&1)", own_program()},
                      variables};
  const auto [layer, kinds] = selected_in(output_of(start, scratch.folder() / "selected"));
  const std::string fact =
      kinds.empty() ? "MPI names none that reaches other machines"
                    : fmt::format("{} between machines, through {}", fmt::join(kinds, ", "), layer);
  if (!has_infiniband() || !std::ranges::all_of(kinds, is_sockets))
    return {Health::ok, "transport", fact};
  return {Health::warning, "transport", fact + ", though this machine has InfiniBand",
          detail::is_open_mpi() ? "Set OMPI_MCA_pml=ucx, which Debian turns off, and see that "
                                  "`ucx_info -d` lists the adapter."
                                : "See that `ucx_info -d` or `fi_info` lists the adapter, and that "
                                  "UCX_TLS and FI_PROVIDER allow it."};
}

}  // namespace lockstep::launcher::doctor
