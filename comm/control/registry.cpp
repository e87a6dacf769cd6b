#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <fstream>
#include <map>

#include <lockstep/base/environment.h>
#include <lockstep/comm/control/registry.h>
#include <lockstep/comm/control/rpc.h>

namespace lockstep::detail::control {
namespace {

constexpr std::string_view entry_suffix = ".lockstep-job";

// XDG_RUNTIME_DIR would not do: a rank that a scheduler started has another than the user's shell.
std::filesystem::path runtime_folder() {
  return environment_text("LOCKSTEP_RUNTIME_DIR")
      .value_or(fmt::format("/tmp/lockstep-{}", geteuid()));
}

/// Not open if there is none.
Descriptor open_private_folder(const std::filesystem::path& path) {
  return naming_file(path, [&] {
    Descriptor folder(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
    if (!folder.is_open() && errno == ENOENT) return folder;
    struct stat facts{};
    if (!folder.is_open() || fstat(folder.number(), &facts) != 0)
      fail_with_errno("open the folder");
    if (facts.st_uid != geteuid() || (facts.st_mode & 077) != 0) {
      fail(
          "the folder must belong to user {} and have mode 700, not to user {} with mode {:o}; "
          "LOCKSTEP_RUNTIME_DIR names another",
          geteuid(), facts.st_uid, facts.st_mode & 0777);
    }
    return folder;
  });
}

JobEntry read_entry(const std::filesystem::path& path) {
  std::ifstream file(path);
  std::string line;
  std::getline(file, line);
  JobEntry entry{path.stem().stem(), Secret::from_hex(line), {}, path};
  while (std::getline(file, line)) entry.addresses.push_back(line);
  return entry;
}

}  // namespace

std::string job_name(std::uint64_t job) { return fmt::format("{:012x}", job >> 16); }

Registration::Registration(const JobEntry& entry, int rank)
    : name_(fmt::format("{}.{}{}", entry.job, rank, entry_suffix)) {
  const std::filesystem::path path = runtime_folder();
  naming_file(path, [&] {
    if (mkdir(path.c_str(), 0700) != 0 && errno != EEXIST) fail_with_errno("make the folder");
  });
  folder_ = open_private_folder(path);
  naming_file(path, [&] {
    // The file gets its real name only once it is complete and locked.
    const std::string draft = name_ + ".draft";
    const int folder = folder_.number();
    file_ =
        Descriptor(openat(folder, draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
    if (!file_.is_open() || flock(file_.number(), LOCK_EX) != 0) fail_with_errno("write");
    write_all(file_, fmt::format("{}\n{}\n", entry.secret.hex(), fmt::join(entry.addresses, "\n")));
    if (renameat(folder, draft.c_str(), folder, name_.c_str()) != 0) fail_with_errno("write");
  });
}

Registration::~Registration() { unlinkat(folder_.number(), name_.c_str(), 0); }

std::vector<JobEntry> list_jobs() {
  const std::filesystem::path folder = runtime_folder();
  if (!open_private_folder(folder).is_open()) return {};
  std::map<std::string, JobEntry> by_job;
  std::error_code ignored;
  for (const auto& found : std::filesystem::directory_iterator(folder, ignored)) {
    const std::filesystem::path& path = found.path();
    if (path.extension() != entry_suffix) continue;
    const Descriptor file(open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC));
    if (!file.is_open()) continue;
    if (flock(file.number(), LOCK_SH | LOCK_NB) == 0) {
      std::filesystem::remove(path, ignored);
      continue;
    }
    try {
      const JobEntry entry = read_entry(path);
      by_job.try_emplace(entry.job, entry);
    } catch (const Error&) {
      continue;  // Its job has ended this very moment.
    }
  }
  std::vector<JobEntry> entries;
  entries.reserve(by_job.size());
  for (auto& [job, entry] : by_job) entries.push_back(std::move(entry));
  return entries;
}

JobStatus ask_for_status(const JobEntry& job) {
  constexpr Seconds time_to_answer{4};
  EventLoop loop(time_to_answer);
  Rpc rpc(loop, job.secret);
  std::optional<JobStatus> status;
  std::size_t refusals = 0;
  const auto take = [&](const std::string& text) {
    if (!status) status = decode<JobStatus>(text);
  };
  for (const std::string& address : job.addresses) {
    const auto stream = rpc.call(address, status_method);
    stream->start({.on_message = take, .on_close = [&](const CallEnd&) { ++refusals; }});
    stream->send("{}");
  }
  const auto all_refuse = [&] { return refusals == job.addresses.size(); };
  loop.run_until(time_to_answer, [&] { return status || all_refuse(); });
  if (status) return *status;
  fail("{}: {}", fmt::format("{}", fmt::join(job.addresses, ", ")),
       all_refuse() ? "no job is there, or the secret is not its own"
                    : "the job does not answer; it may be stopped as a whole");
}

}  // namespace lockstep::detail::control
