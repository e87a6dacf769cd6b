#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <sstream>

#include <lockstep/array/gpu.h>
#include <lockstep/base/environment.h>
#include <lockstep/base/fail.h>
#include <lockstep/base/launcher_environment.h>
#include <lockstep/comm/control/network.h>
#include <lockstep/launcher/run/flags.h>
#include <lockstep/launcher/run/system/processes.h>
#include <lockstep/launcher/run/system/text_files.h>

namespace lockstep::launcher {
namespace {

using detail::fail;

constexpr int most_ranks = 1024;  // On one machine.
constexpr int most_machines = 1024;

template <class Number>
Number number_in(std::string_view flag, std::string_view text, Number least, Number most) {
  Number value{};
  const auto [end, problem] = std::from_chars(text.begin(), text.end(), value);
  const bool is_in_range = value >= least && value <= most;
  if (problem != std::errc() || end != text.end() || !is_in_range) {
    fail("{}: '{}' is not a number from {} to {}", flag, text, least, most);
  }
  return value;
}

Seconds seconds_in(std::string_view flag, std::string_view text) {
  return Seconds(number_in(flag, text, 0.0, 1e9));
}

int count_ranks(const std::string& text) {
  if (text == "gpu" || text == "auto") {
    if (const int gpus = cuda_device_count(); gpus > 0) return gpus;
    if (text == "gpu") fail("--nproc-per-node gpu: this machine has no usable GPU");
  }
  if (text == "cpu" || text == "auto") return detail::allowed_cores();
  return number_in("--nproc-per-node", text, 1, most_ranks);
}

void read_machines(std::string_view text, Settings& settings) {
  const std::size_t colon = text.find(':');
  settings.min_machines = number_in("--nnodes", text.substr(0, colon), 1, most_machines);
  settings.max_machines = colon == std::string_view::npos
                              ? settings.min_machines
                              : number_in("--nnodes, after the colon", text.substr(colon + 1),
                                          settings.min_machines, most_machines);
}

Endpoint read_endpoint(const std::string& text) {
  Endpoint endpoint{text};
  if (const std::size_t colon = text.rfind(':'); colon != text.npos && !text.ends_with(']')) {
    endpoint = {text.substr(0, colon),
                number_in("the port of --rdzv-endpoint", text.substr(colon + 1), 0, 65535)};
  }
  if (endpoint.host.starts_with('[') && endpoint.host.ends_with(']')) {
    endpoint.host = endpoint.host.substr(1, endpoint.host.size() - 2);
  }
  if (endpoint.host.empty()) fail("--rdzv-endpoint: '{}' is not HOST:PORT", text);
  return endpoint;
}

std::optional<Endpoint> choose_endpoint(const RunFlags& flags, int max_machines) {
  if (flags.standalone && max_machines > 1) fail("--standalone is for one machine, not --nnodes");
  if (flags.standalone || (max_machines == 1 && flags.endpoint.empty())) return std::nullopt;
  if (flags.endpoint.empty() && flags.master_address.empty()) {
    fail("--nnodes {} needs --rdzv-endpoint HOST:PORT, the same on each machine", flags.machines);
  }
  Endpoint endpoint = flags.endpoint.empty() ? Endpoint{flags.master_address, flags.master_port}
                                             : read_endpoint(flags.endpoint);
  if (endpoint.port != 0) return endpoint;
  if (max_machines > 1) fail("--rdzv-endpoint: the other machines cannot find port 0");
  return std::nullopt;
}

void read_rendezvous_option(const std::string& option, Settings& settings) {
  const std::size_t equals = option.find('=');
  const std::string key = trimmed(option.substr(0, equals));
  const std::string value = equals == option.npos ? "" : trimmed(option.substr(equals + 1));
  const std::string flag = "--rdzv-conf " + key;
  if (key == "join_timeout" || key == "timeout") {
    settings.join_timeout = seconds_in(flag, value);
  } else if (key == "last_call_timeout") {
    settings.last_call_timeout = seconds_in(flag, value);
  } else if (key == "rejoin_timeout") {
    settings.rejoin_timeout = seconds_in(flag, value);
  } else if (key == "is_host") {
    const bool yes = value == "1" || value == "true" || value == "True";
    const bool no = value == "0" || value == "false" || value == "False";
    if (!yes && !no) fail("{}: '{}' is neither true nor false", flag, value);
    settings.coordinates = yes;
  } else {
    detail::warn(fmt::format(
        "{} is ignored; the keys are join_timeout, last_call_timeout, rejoin_timeout and is_host",
        flag));
  }
}

void check_interface(const std::string& name) {
  const std::vector<std::string> names = interface_names();
  if (name.empty() || std::ranges::find(names, name) != names.end()) return;
  fail("--interface or LOCKSTEP_INTERFACE: this machine has no '{}' with an address, only {}", name,
       fmt::format("{}", fmt::join(names, ", ")));
}

/// A launcher that was itself started as one of several, and has not been told of the others, would
/// train alone while they do the same.
void check_inherited_place(int ranks) {
  const std::optional<std::string> sign = detail::sign_of_other_ranks();
  if (!sign) return;
  const bool describes_this_job =
      *sign == fmt::format("WORLD_SIZE={}", ranks) && !detail::environment_text("RANK");
  if (describes_this_job) return;
  const std::string message = fmt::format(
      "{} says that this launcher is one of several, but it has no --nnodes. Give --nnodes and "
      "--rdzv-endpoint to join the others, or --standalone to run a job of its own",
      *sign);
  // torchrun's variables always mean one job. The tasks of srun or mpirun may be a sweep.
  if (sign->starts_with("WORLD_SIZE=") || sign->starts_with("RANK=") || sign->starts_with("PET_")) {
    fail("{}", message);
  }
  detail::warn(message);
}

std::vector<std::string> locate_program(std::vector<std::string> words) {
  if (!words.empty() && words.front() == "--") {
    words.erase(words.begin());
  } else if (!words.empty() && words.front().starts_with('-')) {
    fail("there is no flag {}; see lockstep run --help", words.front());
  }
  if (words.empty()) fail("name a program, as in: lockstep run -n 2 ./train");
  const std::string& name = words.front();
  auto path = find_program(name);
  if (!path) path = find_program("./" + name);  // As mpirun does.
  if (!path || name.empty()) {
    throw CannotRun(exit_code::not_found, fmt::format("the program '{}' was not found", name));
  }
  if (std::filesystem::is_directory(*path) || access(path->c_str(), X_OK) != 0) {
    throw CannotRun(exit_code::not_runnable, fmt::format("'{}' is not an executable file", name));
  }
  words.front() = *path;
  return words;
}

}  // namespace

Settings interpret(const RunFlags& flags, std::vector<std::string> words) {
  Settings settings = flags.settings;
  settings.ranks = count_ranks(flags.ranks);
  settings.bind = flags.binding != "none";
  if (flags.stop_timeout) settings.stop_timeout = seconds_in("--stop-timeout", *flags.stop_timeout);
  if (const auto seconds = detail::environment_number("LOCKSTEP_HEARTBEAT_TIMEOUT")) {
    settings.heartbeat_timeout = Seconds(*seconds);
  }
  if (settings.heartbeat_timeout.count() > 0) settings.rejoin_timeout = settings.heartbeat_timeout;
  if (settings.interface.empty()) {
    settings.interface = detail::environment_text("LOCKSTEP_INTERFACE").value_or("");
  }
  check_interface(settings.interface);

  read_machines(flags.machines, settings);
  settings.endpoint = choose_endpoint(flags, settings.max_machines);
  if (!flags.machines_were_chosen) check_inherited_place(settings.ranks);
  if (flags.node_rank) {
    settings.node_rank = *flags.node_rank;
    // Beside --rdzv-endpoint, a scheduler's numbers need not put 0 on that machine.
    if (flags.endpoint.empty()) settings.coordinates = *flags.node_rank == 0;
  }
  for (const std::string& list : flags.rendezvous_options) {
    std::istringstream options(list);
    for (std::string option; std::getline(options, option, ',');) {
      read_rendezvous_option(option, settings);
    }
  }

  settings.program = locate_program(std::move(words));
  if (flags.log_folder) {
    std::error_code problem;
    std::filesystem::create_directories(*flags.log_folder, problem);
    if (problem) fail("--log-dir: cannot make '{}': {}", *flags.log_folder, problem.message());
    settings.log_folder = *flags.log_folder;
  }
  return settings;
}

}  // namespace lockstep::launcher
