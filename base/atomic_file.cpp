#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <cerrno>
#include <charconv>
#include <cstdio>
#include <random>

#include <lockstep/base/atomic_file.h>

namespace lockstep::detail {
namespace {

namespace fs = std::filesystem;

fs::path folder_of(const fs::path& path) {
  return path.has_parent_path() ? path.parent_path() : ".";
}

/// A link in /proc, as behind /dev/stdout, stands for a file that is open rather than for a name.
bool is_in_proc(const fs::path& path) {
  struct statfs system{};
  return statfs(folder_of(path).c_str(), &system) == 0 && system.f_type == PROC_SUPER_MAGIC;
}

/// Unlike fs::canonical, it also follows a link to a file that is yet to be made.
fs::path follow_links(fs::path path) {
  constexpr int most_links = 40;
  for (int links = 0; links < most_links && !is_in_proc(path); ++links) {
    std::error_code not_a_link;
    const fs::path next = fs::read_symlink(path, not_a_link);
    if (not_a_link) break;
    path = path.parent_path() / next;
  }
  return path;
}

bool writes_to(int descriptor, const struct stat& file) {
  struct stat own{};
  return fstat(descriptor, &own) == 0 && own.st_dev == file.st_dev && own.st_ino == file.st_ino &&
         (fcntl(descriptor, F_GETFL) & O_ACCMODE) != O_RDONLY;
}

/// Shares the position of a descriptor by which this process already writes to `file`, so that
/// neither overwrites the other. Not open if there is none.
Descriptor join_own_output(const fs::path& target, const struct stat& file) {
  int named = -1;
  if (const std::string name = target.filename(); is_in_proc(target)) {
    std::from_chars(name.data(), name.data() + name.size(), named);
  }
  for (const int descriptor : {named, STDOUT_FILENO, STDERR_FILENO}) {
    if (!writes_to(descriptor, file)) continue;
    std::fflush(stdout);
    return Descriptor(fcntl(descriptor, F_DUPFD_CLOEXEC, 0));
  }
  return Descriptor();
}

void flush_to_disk(const Descriptor& descriptor) {
  // Some file systems cannot do it for a folder.
  if (fsync(descriptor.number()) != 0 && errno != EINVAL) fail_with_errno("write");
}

}  // namespace

AtomicFile::AtomicFile(const fs::path& path) : target_(follow_links(path)) {
  struct stat old{};
  const bool exists = stat(path.c_str(), &old) == 0;
  if (!exists && (errno != ENOENT || path.empty())) fail_with_errno("write");
  // A pipe or a terminal is opened anew instead, since a shared one may be set not to block.
  if (S_ISREG(old.st_mode) || S_ISSOCK(old.st_mode)) descriptor_ = join_own_output(target_, old);
  if (descriptor_.is_open()) return;
  if (exists && (!S_ISREG(old.st_mode) || is_in_proc(target_))) {
    const int append = S_ISREG(old.st_mode) ? O_APPEND : 0;
    descriptor_ = Descriptor(open(path.c_str(), O_WRONLY | O_CLOEXEC | append));
    if (!descriptor_.is_open()) fail_with_errno("write");
    return;
  }
  // A rename would get past the protection of a read-only file.
  if (exists && access(path.c_str(), W_OK) != 0) fail_with_errno("write");

  temporary_ =
      folder_of(target_) / fmt::format(".lockstep-{}-{:08x}.tmp", getpid(), std::random_device()());
  descriptor_ = Descriptor(open(temporary_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (!descriptor_.is_open()) fail_with_errno("write");
  if (exists) fchmod(descriptor_.number(), old.st_mode & ACCESSPERMS);
}

AtomicFile::~AtomicFile() {
  if (!temporary_.empty()) unlink(temporary_.c_str());
}

void AtomicFile::write(std::string_view bytes) { write_all(descriptor_, bytes); }

void AtomicFile::commit() {
  if (temporary_.empty()) return;
  flush_to_disk(descriptor_);
  if (std::rename(temporary_.c_str(), target_.c_str()) != 0) fail_with_errno("replace");
  temporary_.clear();
  const Descriptor folder(open(folder_of(target_).c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (folder.is_open()) flush_to_disk(folder);
}

void save_text(const fs::path& path, std::string_view text) {
  naming_file(path, [&] {
    AtomicFile file(path);
    file.write(text);
    file.commit();
  });
}

void require_writable(const fs::path& path) {
  // To open and close a pipe would tell its reader that the output has ended.
  if (std::error_code ignored; fs::is_fifo(path, ignored)) return;
  naming_file(path, [&] { const AtomicFile trial(path); });
}

fs::path destination_of(const fs::path& path) {
  const fs::path target = follow_links(fs::absolute(path));
  std::error_code problem;
  fs::path resolved = fs::weakly_canonical(target, problem);
  if (problem) resolved = target.lexically_normal();
  return resolved.has_filename() ? resolved : resolved.parent_path();
}

bool would_replace_contents(const fs::path& path) {
  struct stat old{};
  if (stat(path.c_str(), &old) != 0 || !S_ISREG(old.st_mode) || old.st_size == 0) return false;
  const fs::path target = follow_links(path);
  return !is_in_proc(target) && !join_own_output(target, old).is_open();
}

}  // namespace lockstep::detail
