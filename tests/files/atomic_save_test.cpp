#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <csignal>
#include <cstdio>

#include <lockstep/array/files/safetensors.h>
#include <lockstep/base/file.h>

#include "scratch.h"
#include "support/expect.h"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;

/// While one lives, a write past `bytes` fails, much as on a full disk.
class FileSizeLimit {
 public:
  explicit FileSizeLimit(rlim_t bytes) : handler_(std::signal(SIGXFSZ, SIG_IGN)) {
    getrlimit(RLIMIT_FSIZE, &before_);
    const rlimit limit{bytes, before_.rlim_max};
    setrlimit(RLIMIT_FSIZE, &limit);
  }
  ~FileSizeLimit() {
    setrlimit(RLIMIT_FSIZE, &before_);
    std::signal(SIGXFSZ, handler_);
  }

 private:
  sighandler_t handler_;
  rlimit before_{};
};

TEST(AtomicSave, AFailedSaveKeepsTheOldFileAndLeavesNoOther) {
  const Scratch scratch;
  const fs::path path = scratch.write("weights", "old");
  const auto save_too_much = [&] {
    const FileSizeLimit limit(1000);
    save_safetensors(path, {{"a", Array::zeros({1000})}});
  };
  EXPECT_ERROR(save_too_much(), "weights", "cannot write", "File too large");
  EXPECT_EQ(read_file(path), "old");
  EXPECT_EQ(std::distance(fs::directory_iterator(scratch.path()), {}), 1);
}

TEST(AtomicSave, NothingShowsBeforeTheCommit) {
  const Scratch scratch;
  const fs::path path = scratch.write("weights", "old");
  detail::AtomicFile file(path);
  file.write("new");
  EXPECT_EQ(read_file(path), "old");
  file.commit();
  EXPECT_EQ(read_file(path), "new");
}

TEST(AtomicSave, KeepsLinksAndPermissions) {
  const Scratch scratch;
  fs::create_symlink("target", scratch / "link");
  detail::save_text(scratch / "link", "first");
  const fs::perms owner_only = fs::perms::owner_read | fs::perms::owner_write;
  fs::permissions(scratch / "target", owner_only);
  detail::save_text(scratch / "link", "second");
  EXPECT_TRUE(fs::is_symlink(scratch / "link"));
  EXPECT_EQ(read_file(scratch / "target"), "second");
  EXPECT_EQ(fs::status(scratch / "target").permissions(), owner_only);
}

TEST(AtomicSave, WritesIntoAPipeWithoutReplacingIt) {
  const Scratch scratch;
  const fs::path path = scratch / "pipe";
  ASSERT_EQ(mkfifo(path.c_str(), 0600), 0);
  const detail::Descriptor reader(open(path.c_str(), O_RDONLY | O_NONBLOCK));
  detail::save_text(path, "text");
  std::string received(4, '\0');
  EXPECT_EQ(read(reader.number(), received.data(), received.size()), 4);
  EXPECT_EQ(received, "text");
  EXPECT_TRUE(fs::is_fifo(path));
}

TEST(AtomicSave, WritesThroughADescriptorAtItsPosition) {
  const Scratch scratch;
  const fs::path path = scratch.write("log", "");
  const detail::Descriptor log(open(path.c_str(), O_WRONLY));
  fs::create_symlink(fmt::format("/dev/fd/{}", log.number()), scratch / "link");
  detail::write_all(log, "before ");
  detail::require_writable(scratch / "link");
  detail::save_text(scratch / "link", "report");
  detail::write_all(log, " after");
  EXPECT_EQ(read_file(path), "before report after");
}

TEST(AtomicSave, JoinsRedirectedOutputByAnyName) {
  testing::internal::CaptureStdout();
  std::fputs("before ", stdout);
  detail::save_text("/dev/stdout", "first ");
  detail::save_text(fs::canonical("/dev/stdout"), "second ");
  std::fputs("after", stdout);
  EXPECT_EQ(testing::internal::GetCapturedStdout(), "before first second after");
}

TEST(AtomicSave, ABadPathCanBeFoundInAdvance) {
  const Scratch scratch;
  EXPECT_ERROR(detail::require_writable(scratch / "absent/file"), "absent/file", "No such file");
  EXPECT_ERROR(detail::require_writable(scratch / "absent/"), "absent/", "No such file");
  EXPECT_ERROR(detail::require_writable(scratch.path()), "Is a directory");
  EXPECT_ERROR(detail::require_writable(scratch / std::string(300, 'x')), "too long");
  detail::require_writable(scratch / "file");
  EXPECT_TRUE(fs::is_empty(scratch.path()));
}

}  // namespace
}  // namespace lockstep::test
