#include <fmt/format.h>
#include <pwd.h>

#include <algorithm>
#include <numeric>
#include <sstream>

#include <lockstep/base/environment.h>
#include <lockstep/base/limits.h>
#include <lockstep/launcher/run/job/open_mpi.h>
#include <lockstep/launcher/run/job/stand_ins.h>
#include <lockstep/launcher/run/system/text_files.h>

namespace lockstep::launcher {
namespace {

constexpr std::string_view alias_prefix = "lockstep-machine-";

std::string alias_of(int machine) {
  return machine == 0 ? "localhost" : fmt::format("{}{}", alias_prefix, machine);
}

/// The MCA parameters set in files, named as their variables would be. All of the user's count.
/// From the site's file, only the choice of interface outranks our defaults.
std::set<std::string> parameters_set_in_files() {
  std::set<std::string> names;
  const auto read = [&](const std::filesystem::path& file, std::string_view topic) {
    std::istringstream lines(read_text(file));
    for (std::string line; std::getline(lines, line);) {
      const std::string name = trimmed(line.substr(0, line.find('=')));
      if (name.find(topic) != std::string::npos) names.insert("OMPI_MCA_" + name);
    }
  };
  read(detail::environment_text("HOME").value_or("") + "/.openmpi/mca-params.conf", "");
  const auto prefix = std::filesystem::canonical(find_mpirun()).parent_path().parent_path();
  read((prefix == "/usr" ? "/etc/openmpi" : prefix / "etc") / "openmpi-mca-params.conf", "_if_");
  return names;
}

/// mpirun words its command for the user's login shell.
std::string shell_for_daemons() {
  const passwd* user = getpwuid(getuid());
  const std::string shell = user != nullptr ? user->pw_shell : "";
  return shell.ends_with("csh") ? shell : "/bin/sh";
}

}  // namespace

std::string open_mpi_version(const Scratch& scratch) {
  const Command ask{{find_mpirun(), "--version"}, current_environment()};
  const std::string answer = output_of(ask, scratch.folder() / "mpi-version");
  const std::string line = answer.substr(0, answer.find('\n'));
  return line.substr(line.rfind(' ') + 1);
}

int machine_of_alias(const std::string& alias) {
  if (!alias.starts_with(alias_prefix)) detail::fail("'{}' is not a machine of this job", alias);
  return std::stoi(alias.substr(alias_prefix.size()));
}

OpenMpi::OpenMpi(launch::World world, const Scratch& scratch, std::string interface,
                 Environment user_environment)
    : world_(std::move(world)),
      scratch_(scratch),
      interface_(std::move(interface)),
      user_(std::move(user_environment)),
      set_in_files_(parameters_set_in_files()) {}

Command OpenMpi::mpirun() const {
  std::vector<std::string> hosts;
  for (const int ranks : world_.ranks()) {
    hosts.push_back(fmt::format("{}:{}", alias_of(static_cast<int>(hosts.size())), ranks));
  }
  const int size = std::reduce(world_.ranks().begin(), world_.ranks().end());
  std::vector<std::string> words{
      find_mpirun(), "--host", fmt::format("{}", fmt::join(hosts, ",")), "-n", std::to_string(size),
      "--wdir",      "/"};
  if (!user_chose_binding()) words.insert(words.end(), {"--bind-to", "none"});
  std::ranges::copy(stand_in_words(), std::back_inserter(words));
  return command(std::move(words), user_);
}

Command OpenMpi::daemon(const std::string& command_from_mpirun) const {
  return command({shell_for_daemons(), "-c", command_from_mpirun}, user_);
}

Environment OpenMpi::daemon_variables() const {
  const WorldFiles files{scratch_.world_folder()};
  Environment variables = unless_set({
      {"OMPI_ALLOW_RUN_AS_ROOT", "1"},
      {"OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"},
      {"OMPI_MCA_oob_tcp_if_include", interface_},
      // Version 5 refuses loopback on a machine that has another interface.
      {"PRTE_MCA_prte_if_include", interface_ == "lo" ? "" : interface_},
  });
  variables["TMPDIR"] = variables[WorldFiles::variable] = files.folder;
  // Daemons that know their machines by one name take each other's ranks for their own.
  if (world_.machine() != 0) {
    variables["PMIX_HOSTNAME"] = alias_of(world_.machine());
    return variables;
  }

  // The agents say which machines there are and start the daemons, also under a scheduler.
  // mpirun looks for ssh even when it has no other machine to reach.
  for (const auto& [prefix, ssh, runtime] :
       {std::array{"OMPI_MCA_", "rsh", "orte"}, std::array{"PRTE_MCA_", "ssh", "prte"}}) {
    const auto set = [&](const std::string& name, const std::string& value) {
      variables[prefix + name] = value;
    };
    const std::string plm = fmt::format("plm_{}_", ssh);
    set("ras", "^slurm,tm,pbs,lsf,gridengine");
    set("plm", ssh);
    set(plm + "agent", fmt::format("{} {}", files.launcher().string(), shell_command));
    if (is_alone()) continue;
    set(plm + "no_tree_spawn", "1");
    set(plm + "num_concurrent", std::to_string(world_.ranks_size() + 1));
    set(plm + "pass_environ_mca_params", "0");  // Each machine has its own interface.
    set(fmt::format("{}_leave_session_attached", runtime), "1");  // So that errors are seen.
  }
  variables["OMPI_MCA_if_base_do_not_resolve"] = "1";  // No name server knows the aliases.
  return variables;
}

Environment OpenMpi::rank_variables() const {
  Environment defaults{
      {"OMPI_MCA_btl_tcp_if_include", interface_},
      // Containers deny the ptrace that single-copy transfers need.
      {"OMPI_MCA_btl_vader_single_copy_mechanism", "none"},
      {"OMPI_MCA_smsc", "^cma"},
  };
  for (const char* component : {"btl_vader", "btl_sm", "osc_sm", "osc_rdma"}) {
    defaults[fmt::format("OMPI_MCA_{}_backing_directory", component)] = scratch_.memory_folder();
  }
  if (is_alone() && !user_has_set("OMPI_MCA_btl") && !user_has_set("OMPI_MCA_pml")) {
    // So the ranks open no port, and lose no time in looking for a fabric.
    defaults.insert({{"OMPI_MCA_pml", "ob1"}, {"OMPI_MCA_btl", "self,vader"}});
  }
  if (world_.ranks(world_.machine()) > detail::allowed_cores()) {
    defaults["OMPI_MCA_mpi_yield_when_idle"] = "1";
  }
  return unless_set(std::move(defaults));
}

bool OpenMpi::user_chose_binding() const {
  return user_has_set("OMPI_MCA_hwloc_base_binding_policy") ||
         user_has_set("PRTE_MCA_hwloc_default_binding_policy");
}

bool OpenMpi::user_has_set(const std::string& variable) const {
  return user_.contains(variable) || set_in_files_.contains(variable);
}

Environment OpenMpi::unless_set(Environment defaults) const {
  std::erase_if(defaults, [&](const auto& variable) {
    const std::string& name = variable.first;
    return user_has_set(name) || user_has_set(name.substr(0, name.rfind("include")) + "exclude");
  });
  return defaults;
}

}  // namespace lockstep::launcher
