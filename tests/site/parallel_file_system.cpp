// The ways of some cluster file systems, as seen from the machine that MOCK_HOST names. MOCK_SYSTEM
// is:
//
//   gpfs        flock() holds on one machine only
//   localflock  and so does fcntl(), as on Lustre
//   dvs         flock() fails with errno 524
//   lockless    and so does fcntl()
//   bucket      a folder cannot be renamed
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <string_view>

namespace {

bool is_system(std::string_view name) {
  const char* chosen = std::getenv("MOCK_SYSTEM");
  return chosen != nullptr && name == chosen;
}

bool is_lock_file(int descriptor) {
  std::error_code ignored;
  const auto path =
      std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(descriptor), ignored);
  return path.filename() == "lock";
}

int fail_with(int error) {
  errno = error;
  return -1;
}

template <class Function>
Function* real(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name,cert-dcl50-cpp,modernize-avoid-variadic-functions)
int flock(int descriptor, int operation) noexcept {
  if (!is_lock_file(descriptor)) return real<int(int, int)>("flock")(descriptor, operation);
  return is_system("dvs") || is_system("lockless") ? fail_with(524) : 0;
}

int fcntl(int descriptor, int command, ...) {
  va_list arguments;
  va_start(arguments, command);
  void* argument = va_arg(arguments, void*);
  va_end(arguments);
  if (command == F_OFD_SETLK && is_system("localflock")) return 0;
  if (command == F_OFD_SETLK && is_system("lockless")) return fail_with(524);
  return real<int(int, int, ...)>("fcntl")(descriptor, command, argument);
}

int rename(const char* from, const char* to) noexcept {
  std::error_code ignored;
  if (is_system("bucket") && std::filesystem::is_directory(from, ignored)) return fail_with(ENOSYS);
  return real<int(const char*, const char*)>("rename")(from, to);
}

int gethostname(char* name, size_t length) noexcept {
  std::snprintf(name, length, "%s", std::getenv("MOCK_HOST"));
  return 0;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name,cert-dcl50-cpp,modernize-avoid-variadic-functions)
