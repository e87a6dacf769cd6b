#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <random>

#include <lockstep/base/environment.h>
#include <lockstep/base/file.h>
#include <lockstep/launcher/run/system/scratch.h>

namespace lockstep::launcher {
namespace {

namespace fs = std::filesystem;

constexpr const char* shared_memory_root = "/dev/shm";

/// A socket's path is short, and Open MPI splits the paths that it is given at spaces and colons.
bool suits_open_mpi(const std::string& path) {
  constexpr std::size_t longest = 40;
  const auto is_plain = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || std::string_view("/._-").find(letter) != std::string::npos;
  };
  return path.starts_with('/') && path.size() <= longest && std::ranges::all_of(path, is_plain) &&
         access(path.c_str(), W_OK) == 0;
}

fs::path temporary_root() {
  for (const std::string& path : {detail::environment_text("TMPDIR").value_or(""),
                                  std::string("/tmp"), std::string(shared_memory_root)}) {
    if (suits_open_mpi(path)) return path;
  }
  detail::fail("run: /tmp cannot be written; set TMPDIR to a short, plain path that can");
}

void make_private_folder(const fs::path& path) {
  if (mkdir(path.c_str(), 0700) == 0) return;
  detail::naming_file(path, [] { detail::fail_with_errno("make the folder"); });
}

void remove_shared_memory(const std::string& prefix) {
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(shared_memory_root, ignored)) {
    if (entry.path().filename().string().starts_with(prefix)) fs::remove_all(entry, ignored);
  }
}

}  // namespace

Scratch::Scratch()
    : name_(fmt::format("lockstep-run-{:08x}", std::random_device()())),
      folder_(temporary_root() / name_) {}

fs::path Scratch::memory_folder() const {
  if (access(shared_memory_root, W_OK) != 0) return folder_ / "memory";
  return fs::path(shared_memory_root) / (name_ + "-mpi");
}

void Scratch::create() const {
  make_private_folder(folder_);
  make_private_folder(memory_folder());
}

void Scratch::renew_world() const {
  std::error_code ignored;
  fs::remove_all(world_folder(), ignored);
  for (const auto& entry : fs::directory_iterator(memory_folder(), ignored)) {
    fs::remove_all(entry, ignored);
  }
  remove_shared_memory(segment_prefix());
  make_private_folder(world_folder());
}

void Scratch::remove() const {
  std::error_code ignored;
  fs::remove_all(folder_, ignored);
  remove_shared_memory(name_);
}

}  // namespace lockstep::launcher
