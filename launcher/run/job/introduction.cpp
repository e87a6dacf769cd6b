#include <dlfcn.h>
#include <zlib.h>

#include <lockstep/array/version.h>
#include <lockstep/comm/control/network.h>
#include <lockstep/launcher/run/job/introduction.h>
#include <lockstep/launcher/run/job/open_mpi.h>
#include <lockstep/launcher/run/system/text_files.h>

namespace lockstep::launcher {
namespace {

/// Tells builds apart. Scripts count as equal, since each machine may have its own.
std::string fingerprint_of(const std::filesystem::path& path) {
  const detail::Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  std::string part = read_some(file);
  if (!part.starts_with("\177ELF")) return "a script";
  uLong sum = 0;
  std::size_t bytes = 0;
  for (; !part.empty(); part = read_some(file)) {
    sum = crc32_z(sum, reinterpret_cast<const Bytef*>(part.data()), part.size());
    bytes += part.size();
  }
  return fmt::format("{} bytes with CRC {:08x}", bytes, sum);
}

std::filesystem::path own_library() {
  Dl_info found{};
  return dladdr(version(), &found) != 0 ? found.dli_fname : own_program();
}

}  // namespace

launch::Join introduce(const Settings& settings, const Scratch& scratch) {
  launch::Join join;
  join.set_protocol(launch::VERSION);
  join.set_host(host_name());
  join.set_ranks(settings.ranks);
  join.set_node_rank(settings.node_rank);
  if (!settings.endpoint) return join;

  auto& terms = *join.mutable_terms();
  terms["--rdzv-id"] = settings.job_name;
  terms["--nnodes"] = fmt::format("{}:{}", settings.min_machines, settings.max_machines);
  terms["version of Lockstep"] = version();
  auto& builds = *join.mutable_builds();
  builds["Open MPI"] = open_mpi_version(scratch);
  builds["launcher"] = fingerprint_of(own_program());
  builds["library"] = fingerprint_of(own_library());
  builds["program"] = fingerprint_of(settings.program.front());
  return join;
}

}  // namespace lockstep::launcher
