#include <dlfcn.h>
#include <unistd.h>

#include <string>

#include <lockstep/base/environment.h>
#include <lockstep/base/fail.h>
#include <lockstep/base/plugin.h>

namespace lockstep::detail {
namespace {

std::string plugin_folder() {
  if (const auto chosen = environment_text("LOCKSTEP_PLUGIN_PATH")) return *chosen;
  Dl_info library{};
  dladdr(reinterpret_cast<void*>(&plugin_folder), &library);
  const std::string path = library.dli_fname != nullptr ? library.dli_fname : "";
  const std::size_t slash = path.rfind('/');
  return slash == std::string::npos ? "." : path.substr(0, slash);
}

}  // namespace

void* load_plugin_symbol(std::string_view name, const char* symbol) {
  const std::string path = fmt::format("{}/liblockstep_{}.so", plugin_folder(), name);
  if (access(path.c_str(), F_OK) != 0) return nullptr;
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* address = library != nullptr ? dlsym(library, symbol) : nullptr;
  if (address == nullptr) fail("{}: cannot be loaded: {}", path, dlerror());
  return address;
}

}  // namespace lockstep::detail
