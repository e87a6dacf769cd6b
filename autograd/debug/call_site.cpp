#include <dlfcn.h>
#include <execinfo.h>
#include <fcntl.h>
#include <link.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <filesystem>

#include <lockstep/autograd/debug/call_site.h>
#include <lockstep/base/fail.h>
#include <lockstep/base/scoped.h>

namespace lockstep::detail {
namespace {

constexpr int frames_captured = 64;
constexpr int frames_shown = 3;

/// What a program prints, or nothing if it cannot be started. No shell sees the arguments.
std::string output_of(std::vector<std::string> command) {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) return {};
  const OnExit close_reading_end([&] { close(ends[0]); });
  std::vector<char*> arguments(command.size() + 1);
  for (std::size_t i = 0; i < command.size(); ++i) arguments[i] = command[i].data();

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
  pid_t child = 0;
  const int problem =
      posix_spawnp(&child, arguments[0], &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  close(ends[1]);
  if (problem != 0) return {};

  std::string output;
  std::array<char, 1024> block{};
  for (ssize_t count = 0; (count = read(ends[0], block.data(), block.size())) > 0;) {
    output.append(block.data(), count);
  }
  waitpid(child, nullptr, 0);
  return output;
}

const link_map* binary_of(const void* address) {
  Dl_info info{};
  void* binary = nullptr;
  dladdr1(address, &info, &binary, RTLD_DL_LINKMAP);
  return static_cast<const link_map*>(binary);
}

std::string describe_frame(const void* return_address, const link_map& binary) {
  std::error_code ignored;
  const std::string path = *binary.l_name != '\0'
                               ? binary.l_name
                               : std::filesystem::read_symlink("/proc/self/exe", ignored).string();
  // One byte back lies inside the call, and so on its line.
  const std::string offset =
      fmt::format("{:#x}", reinterpret_cast<std::uintptr_t>(return_address) - binary.l_addr - 1);
  std::string text = output_of({"addr2line", "-Cfip", "-e", path, offset});
  if (text.empty() || text.starts_with("??")) return path + "+" + offset;
  text.pop_back();
  return text;
}

}  // namespace

CallSite::CallSite() : frames_(frames_captured) {
  frames_.resize(backtrace(frames_.data(), frames_captured));
}

std::string CallSite::describe() const {
  static const char marker = 0;
  const link_map* library = binary_of(&marker);
  std::string text;
  int shown = 0;
  bool entered = false;  // A sanitizer puts frames of its own before the library's.
  for (const void* frame : frames_) {
    const link_map* binary = binary_of(frame);
    entered = entered || binary == library;
    if (!entered || binary == nullptr || binary == library) continue;
    text += fmt::format("{}  {}", shown > 0 ? "\n" : "", describe_frame(frame, *binary));
    if (++shown == frames_shown) break;
  }
  return text;
}

}  // namespace lockstep::detail
