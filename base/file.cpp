#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>
#include <zlib.h>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <cstdio>
#include <random>
#include <system_error>

#include <lockstep/base/file.h>

namespace lockstep::detail {

void fail_with_errno(std::string_view verb) {
  fail("cannot {}: {}", verb, std::generic_category().message(errno));
}

void fail_cut_off(std::string_view what, std::uint64_t needed, std::uint64_t present) {
  fail("the file is cut off: {} takes {} bytes, but only {} are there", what, needed, present);
}

std::string printable(std::string_view bytes) {
  constexpr std::size_t longest = 200;
  std::string text;
  for (const unsigned char byte : bytes.substr(0, longest)) {
    const bool plain = byte >= ' ' && byte <= '~';
    text += plain ? std::string(1, static_cast<char>(byte)) : fmt::format("\\x{:02x}", byte);
  }
  return bytes.size() > longest ? text + "..." : text;
}

std::uint32_t crc32_of(std::string_view bytes, std::uint32_t so_far) {
  if (bytes.empty()) return so_far;  // zlib takes a null pointer for a request to start anew.
  return crc32_z(so_far, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
}

std::uint32_t join_crc32(std::uint32_t first, std::uint32_t second, std::uint64_t second_bytes) {
  return crc32_combine(first, second, static_cast<z_off_t>(second_bytes));
}

Descriptor::~Descriptor() {
  if (is_open()) close(number_);
}

void write_all(const Descriptor& descriptor, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t put = TEMP_FAILURE_RETRY(write(descriptor.number(), bytes.data(), bytes.size()));
    if (put < 0) fail_with_errno("write");
    bytes.remove_prefix(static_cast<std::size_t>(put));
  }
}

void write_at(const Descriptor& descriptor, std::uint64_t offset, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t put = TEMP_FAILURE_RETRY(
        pwrite(descriptor.number(), bytes.data(), bytes.size(), static_cast<off_t>(offset)));
    if (put < 0) fail_with_errno("write");
    bytes.remove_prefix(static_cast<std::size_t>(put));
    offset += put;
  }
}

void flush_to_disk(const Descriptor& descriptor) {
  // Some file systems cannot sync a folder.
  if (fsync(descriptor.number()) != 0 && errno != EINVAL) fail_with_errno("write");
}

// Without O_NONBLOCK, opening a named pipe would wait for a writer.
InputFile::InputFile(const std::filesystem::path& path)
    : descriptor_(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  struct stat status{};
  if (!descriptor_.is_open() || fstat(descriptor_.number(), &status) != 0) fail_with_errno("open");
  if (S_ISDIR(status.st_mode)) fail("this is a folder, not a file");
  if (!S_ISREG(status.st_mode)) fail("this is a pipe or a device, not a regular file");
  if (status.st_size == 0) fail("the file is empty");
  remaining_ = static_cast<std::uint64_t>(status.st_size);
}

void InputFile::require(std::uint64_t count, std::string_view what) const {
  if (count > remaining_) fail_cut_off(what, count, remaining_);
}

void InputFile::read(void* destination, std::size_t count, std::string_view what) {
  require(count, what);
  for (std::size_t done = 0; done < count;) {
    const ssize_t got = TEMP_FAILURE_RETRY(
        ::read(descriptor_.number(), static_cast<char*>(destination) + done, count - done));
    if (got < 0) fail_with_errno("read");
    if (got == 0) fail_cut_off(what, count, done);
    done += static_cast<std::size_t>(got);
  }
  remaining_ -= count;
}

void InputFile::read_at(std::uint64_t offset, void* destination, std::size_t count,
                        std::string_view what) const {
  for (std::size_t done = 0; done < count;) {
    const ssize_t got =
        TEMP_FAILURE_RETRY(pread(descriptor_.number(), static_cast<char*>(destination) + done,
                                 count - done, static_cast<off_t>(offset + done)));
    if (got < 0) fail_with_errno("read");
    if (got == 0) fail_cut_off(what, count, done);
    done += static_cast<std::size_t>(got);
  }
}

std::string InputFile::read_text(std::size_t count, std::string_view what) {
  require(count, what);
  std::string text(count, '\0');
  read(text.data(), count, what);
  return text;
}

std::string file_contents(const std::filesystem::path& path, std::uint64_t most) {
  InputFile file(path);
  return file.read_text(std::min(file.remaining(), most), "its contents");
}

// ---- atomic writes: write a temporary file, fsync it, rename it, fsync its folder ---------------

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
  flush_folder(folder_of(target_));
}

void flush_folder(const fs::path& path) {
  const Descriptor folder(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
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
