#include <fcntl.h>
#include <sys/mman.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <optional>
#include <random>
#include <set>
#include <system_error>

#include <lockstep/array/core/format.h>
#include <lockstep/base/environment.h>
#include <lockstep/comm/shm/shared_memory.h>

namespace lockstep::detail {
namespace {

/// Open MPI keeps a sparse file of 4 MiB for each rank, and dies of SIGBUS if it cannot fill it.
constexpr std::size_t headroom_for_each_rank = std::size_t{5} << 20;

[[noreturn]] void fail_with(int error) { throw std::system_error(error, std::generic_category()); }

/// `lockstep run` chooses the prefix, so that it can remove what a killed rank has left.
std::string segment_prefix() {
  return environment_text("LOCKSTEP_SEGMENT_PREFIX").value_or("lockstep");
}

/// An open file of POSIX shared memory. The name goes when the rank that created it closes it.
class SharedFile {
 public:
  enum class Mode { create, open };

  SharedFile(std::uint64_t key, Mode mode)
      : name_(fmt::format("/{}-{:016x}", segment_prefix(), key)),
        created_(mode == Mode::create),
        descriptor_(shm_open(name_.c_str(), created_ ? O_RDWR | O_CREAT | O_EXCL : O_RDWR, 0600)) {
    if (descriptor_ < 0) fail_with(errno);
  }
  SharedFile(const SharedFile&) = delete;
  SharedFile& operator=(const SharedFile&) = delete;
  ~SharedFile() {
    close(descriptor_);
    if (created_) shm_unlink(name_.c_str());
  }

  int descriptor() const { return descriptor_; }

  /// Claims every page now. One that is claimed only when touched is a SIGBUS if none is left.
  void reserve(std::size_t bytes, std::size_t headroom) const {
    require_room(bytes + headroom);
    int error = EINTR;
    while (error == EINTR) error = posix_fallocate(descriptor_, 0, static_cast<off_t>(bytes));
    if (error != 0) fail_with(error);
    require_room(headroom);  // Another job may have been reserving too.
  }

 private:
  void require_room(std::size_t bytes) const {
    struct statvfs volume{};
    if (fstatvfs(descriptor_, &volume) != 0) fail_with(errno);
    const bool has_limit = volume.f_blocks != 0;
    if (has_limit && volume.f_bavail * volume.f_frsize < bytes) fail_with(ENOSPC);
  }

  std::string name_;
  bool created_;
  int descriptor_;
};

/// What the ranks tell each other about one allocation, before and after they map it.
struct Attempt {
  std::uint64_t key = 0;
  std::size_t bytes = 0;
  int leader = 0;
  int error = 0;
};

std::uint64_t random_key() {
  std::random_device source;
  return std::uniform_int_distribution<std::uint64_t>()(source);
}

std::size_t whole_pages(std::size_t bytes) {
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  return (bytes + page - 1) / page * page;
}

/// Every rank calls this, so that all know the warning has been given, whichever group is next.
void warn_once(const Link& link, int rank, const Attempt& attempt) {
  static std::atomic<bool> warned = false;
  if (warned.exchange(true) || link.rank() != 0) return;
  warn(fmt::format(
      "{} cannot get {:.1f} MiB of shared memory in /dev/shm ({}), so collectives take a slower "
      "path; in a container, raise --shm-size",
      link.name_of(rank), static_cast<double>(attempt.bytes) / (1 << 20),
      std::generic_category().message(attempt.error)));
}

}  // namespace

SharedMemory::SharedMemory(int descriptor, std::size_t parts, std::size_t part_bytes)
    : part_bytes_(part_bytes) {
  const std::size_t bytes = parts * part_bytes;
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  if (start == MAP_FAILED) fail_with(errno);
  mapping_ = {static_cast<std::byte*>(start), bytes};
}

SharedMemory::~SharedMemory() { munmap(mapping_.data(), mapping_.size()); }

// The leader of each node creates a file and sends its key, and then all local ranks map it. The
// name is unlinked as soon as they have, so nothing is left behind by a rank that dies later.
Sharing share_memory(Link& link, std::span<const int> local_ranks, std::size_t bytes,
                     const GroupOptions& options) {
  const std::size_t part_bytes = whole_pages(bytes);
  const int first = local_ranks.front();
  Attempt attempt{.bytes = part_bytes * local_ranks.size(), .leader = first};
  const auto try_to = [&](const auto& step) {
    if (local_ranks.size() == 1 || attempt.error != 0) return;
    try {
      step();
    } catch (const std::system_error& failure) {
      attempt.error = failure.code().value();
    }
  };

  std::optional<SharedFile> file;
  if (link.rank() == first) {
    try_to([&] {
      if (attempt.bytes > options.shared_bytes_limit) fail_with(ENOSPC);
      attempt.key = random_key();
      const auto processes = static_cast<std::size_t>(link.membership().processes_on_machine);
      file.emplace(attempt.key, SharedFile::Mode::create)
          .reserve(attempt.bytes, processes * headroom_for_each_rank);
    });
    if (attempt.error != 0) file.reset();
  }
  attempt = all_gather_values(link, attempt)[first];

  Sharing sharing;
  try_to([&] {
    if (!file) file.emplace(attempt.key, SharedFile::Mode::open);
    sharing.memory =
        std::make_shared<SharedMemory>(file->descriptor(), local_ranks.size(), part_bytes);
  });
  const std::vector<Attempt> attempts = all_gather_values(link, attempt);

  std::set<int> failed;
  for (int rank = 0; rank < link.size(); ++rank) {
    if (attempts[rank].error == 0) continue;
    failed.insert(attempts[rank].leader);
    warn_once(link, rank, attempts[rank]);
  }
  for (const Attempt& other : attempts) {
    sharing.refused.push_back(failed.contains(other.leader));
  }
  if (failed.contains(first)) sharing.memory = nullptr;
  return sharing;
}

}  // namespace lockstep::detail
