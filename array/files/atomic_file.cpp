#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <random>

#include <lockstep/array/files/atomic_file.h>

namespace lockstep::detail {
namespace {

namespace fs = std::filesystem;

/// Unlike fs::canonical, it also follows a link to a file that is yet to be made.
fs::path follow_links(fs::path path) {
  constexpr int most_links = 40;
  for (int links = 0; links < most_links; ++links) {
    std::error_code not_a_link;
    const fs::path next = fs::read_symlink(path, not_a_link);
    if (not_a_link) break;
    path = path.parent_path() / next;
  }
  return path;
}

fs::path folder_of(const fs::path& path) {
  return path.has_parent_path() ? path.parent_path() : ".";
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
  if (exists && !S_ISREG(old.st_mode)) {
    descriptor_ = Descriptor(open(path.c_str(), O_WRONLY | O_CLOEXEC));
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

void AtomicFile::write(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t put =
        TEMP_FAILURE_RETRY(::write(descriptor_.number(), bytes.data(), bytes.size()));
    if (put < 0) fail_with_errno("write");
    bytes.remove_prefix(static_cast<std::size_t>(put));
  }
}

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

}  // namespace lockstep::detail
