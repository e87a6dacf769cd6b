#include <dlfcn.h>
#include <link.h>
#include <mpi.h>

#include <filesystem>
#include <string_view>

#include <lockstep/base/environment.h>
#include <lockstep/base/fail.h>
#include <lockstep/comm/mpi/thread_level.h>

namespace lockstep::detail {
namespace {

bool is_part_of_mpi(const char* file) {
  return std::filesystem::path(file).filename().string().starts_with("libmpi");
}

bool links_mpi(const link_map& object) {
  ElfW(Addr) names = 0;
  for (const ElfW(Dyn)* entry = object.l_ld; entry->d_tag != DT_NULL; ++entry) {
    if (entry->d_tag == DT_STRTAB) names = entry->d_un.d_ptr;
  }
  if (names < object.l_addr)
    names += object.l_addr;  // The loader relocates only some objects' tables.
  for (const ElfW(Dyn)* entry = object.l_ld; entry->d_tag != DT_NULL; ++entry) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): ELF has addresses as integers.
    const auto* name = reinterpret_cast<const char*>(names + entry->d_un.d_val);
    if (entry->d_tag == DT_NEEDED && is_part_of_mpi(name)) return true;
  }
  return false;
}

/// Whether the program, or a library other than this one, was linked with MPI.
bool has_other_user_of_mpi() {
  Dl_info ignored{};
  link_map* own = nullptr;
  dladdr1(reinterpret_cast<void*>(&has_other_user_of_mpi), &ignored, reinterpret_cast<void**>(&own),
          RTLD_DL_LINKMAP);
  if (own == nullptr) return true;
  const link_map* object = own;
  while (object->l_prev != nullptr) object = object->l_prev;
  for (; object != nullptr; object = object->l_next) {
    if (object == own || object->l_ld == nullptr || is_part_of_mpi(object->l_name)) continue;
    if (links_mpi(*object)) return true;
  }
  return false;
}

}  // namespace

int wanted_thread_level() {
  const std::string choice = environment_text("LOCKSTEP_MPI_THREADS")
                                 .value_or(has_other_user_of_mpi() ? "multiple" : "serialized");
  if (choice != "serialized" && choice != "multiple") {
    fail("LOCKSTEP_MPI_THREADS: '{}' is neither serialized nor multiple", choice);
  }
  return choice == "multiple" ? MPI_THREAD_MULTIPLE : MPI_THREAD_SERIALIZED;
}

}  // namespace lockstep::detail
