#include <fmt/format.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>

#include <lockstep/array/backend/gpu_loader.h>
#include <lockstep/array/gpu.h>
#include <lockstep/base/environment.h>
#include <lockstep/comm/control/network.h>
#include <lockstep/comm/nccl/plugin.h>
#include <lockstep/launcher/doctor/doctor.h>

namespace lockstep::launcher::doctor {
namespace {

namespace fs = std::filesystem;

/// Empty if `attempt` succeeds.
template <class Attempt>
std::string failure_of(const Attempt& attempt) {
  try {
    attempt();
    return {};
  } catch (const Error& error) {
    return error.what();
  }
}

bool is_present(const fs::path& path) { return access(path.c_str(), F_OK) == 0; }

Finding check_nccl() {
  const std::string failure = failure_of(detail::nccl::library);
  if (failure.empty()) return {Health::ok, "NCCL", "it loads"};
  return {Health::warning, "NCCL", failure + ", so gradients go through the host",
          "Install NCCL, put it on LD_LIBRARY_PATH, and build Lockstep where CMake finds it."};
}

Finding check_interfaces() {
  std::vector<std::string> names = detail::control::interface_names();
  if (const auto chosen = detail::environment_text("LOCKSTEP_INTERFACE");
      chosen && std::ranges::find(names, *chosen) == names.end()) {
    return {Health::problem, "interfaces",
            fmt::format("LOCKSTEP_INTERFACE is '{}', which has no address here", *chosen),
            fmt::format("Unset it, or choose one of {}.", fmt::join(names, ", "))};
  }
  std::erase(names, "lo");
  if (names.empty())
    return {Health::ok, "interfaces", "only loopback, so jobs stay on this machine"};
  const std::string list = fmt::format("{}", fmt::join(names, ", "));
  if (names.size() == 1) return {Health::ok, "interfaces", list};
  return {
      Health::warning, "interfaces",
      list + ": across machines, plain mpirun tries all, and can hang on one that leads nowhere",
      "Give it --mca btl_tcp_if_include NAME. `lockstep run` picks the one by itself."};
}

Finding check_infiniband() {
  rlimit locked{};
  getrlimit(RLIMIT_MEMLOCK, &locked);
  if (locked.rlim_cur == RLIM_INFINITY) return {Health::ok, "InfiniBand", "memory can be locked"};
  return {Health::warning, "InfiniBand",
          fmt::format("only {} KiB of memory can be locked", locked.rlim_cur >> 10),
          "Run `ulimit -l unlimited`, or give a container --ulimit memlock=-1."};
}

}  // namespace

Findings check_shared_memory() {
  constexpr std::uintmax_t comfortable_mib = 256;
  const std::string subject = "shared memory";
  std::error_code problem;
  const std::uintmax_t free_mib = fs::space("/dev/shm", problem).available >> 20;
  if (problem || access("/dev/shm", W_OK) != 0) {
    return {{Health::warning, subject,
             "/dev/shm cannot be written, so local ranks take a slower path",
             "Mount a tmpfs there, with mode 1777."}};
  }
  const std::string room = fmt::format("/dev/shm has {} MiB free", free_mib);
  if (free_mib >= comfortable_mib) return {{Health::ok, subject, room}};
  return {{Health::warning, subject, room + "; gradients that do not fit take a slower path",
           "Allow a model's size for each rank, as with a container's --shm-size 1g."}};
}

Findings check_gpus() {
  const std::string failure = failure_of([] { detail::cuda::resolve_gpu("cuda"); });
  if (failure.empty()) {
    return {{Health::ok, "GPUs", fmt::format("{} can be used", cuda_device_count())}, check_nccl()};
  }
  const Finding nccl{Health::ok, "NCCL", "not needed without a GPU"};
  if (!is_present("/dev/nvidiactl")) {
    return {{Health::ok, "GPUs", "none: this machine shows no NVIDIA driver"}, nccl};
  }
  return {{Health::warning, "GPUs", failure,
           "Build where CMake finds CUDA; check nvidia-smi and CUDA_VISIBLE_DEVICES."},
          nccl};
}

bool has_infiniband() {
  std::error_code problem;
  return !fs::is_empty("/sys/class/infiniband", problem) && !problem;
}

Findings check_network() {
  Findings findings{check_interfaces()};
  if (has_infiniband()) findings.push_back(check_infiniband());
  return findings;
}

}  // namespace lockstep::launcher::doctor
