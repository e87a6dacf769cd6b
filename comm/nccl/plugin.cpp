#include <chrono>
#include <future>
#include <thread>

#include <lockstep/base/environment.h>
#include <lockstep/base/fail.h>
#include <lockstep/base/plugin.h>
#include <lockstep/comm/nccl/plugin.h>

namespace lockstep::detail::nccl {
namespace {

// A healthy ncclCommAbort takes seconds, since it waits for NCCL's own threads and for the peers,
// and to leave it behind can crash the exit. After a failure the error must not wait for it.
constexpr std::chrono::seconds time_to_abort_when_idle{10};
constexpr std::chrono::seconds time_to_abort_work{1};

const Library& load_library() {
  void* entry = load_plugin_symbol("nccl", "lockstep_nccl_library");
  if (entry == nullptr) {
    fail("this Lockstep was built without NCCL, or its liblockstep_nccl.so is missing");
  }
  return *reinterpret_cast<decltype(&lockstep_nccl_library)>(entry)();
}

}  // namespace

const Library& library() {
  static const Library& loaded = load_library();
  return loaded;
}

void Discard::operator()(Communicator* communicator) const noexcept {
  try {
    const bool is_busy = communicator->has_work_in_flight();
    std::packaged_task destroy([=] { std::default_delete<Communicator>()(communicator); });
    const std::future<void> destroyed = destroy.get_future();
    std::thread(std::move(destroy)).detach();
    destroyed.wait_for(is_busy ? time_to_abort_work : time_to_abort_when_idle);
  } catch (const std::exception& failure) {
    warn(fmt::format("an NCCL communicator is left as it is: {}", failure.what()));
  }
}

}  // namespace lockstep::detail::nccl
