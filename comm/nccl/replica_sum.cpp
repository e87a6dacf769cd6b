// The sum is one grouped ncclReduce over the GPUs of this process, ordered by stream, so the host
// does not wait for it. Where NCCL cannot be used, the terms are copied to one device and added
// there.

#include <algorithm>
#include <mutex>
#include <set>
#include <vector>

#include <lockstep/array/backend/backend.h>
#include <lockstep/array/backend/compute.h>
#include <lockstep/array/core/format.h>
#include <lockstep/base/environment.h>
#include <lockstep/base/polling.h>
#include <lockstep/base/scoped.h>
#include <lockstep/comm/core/options.h>
#include <lockstep/comm/core/staging.h>
#include <lockstep/comm/nccl/plugin.h>
#include <lockstep/comm/nccl/replica_sum.h>

namespace lockstep::detail {
namespace {

Device gpu_numbered(int index) { return fmt::format("cuda:{}", index); }

void await_nccl(const std::function<bool()>& ready) {
  const double limit = environment_number("LOCKSTEP_TIMEOUT").value_or(GroupOptions().timeout);
  if (!poll_for(limit > 0 ? Seconds(limit) : Seconds::max(), ready)) {
    fail("sum_across_devices: waited {} s for NCCL (LOCKSTEP_TIMEOUT sets the limit)", limit);
  }
}

/// Every rank of a communicator must bring a term. Those with none, root among them, bring zeros.
Array term_on(Device gpu, std::span<const Array> terms) {
  const auto found = std::ranges::find(terms, gpu, &Array::device);
  if (found != terms.end()) return found->contiguous();
  return Array::zeros(terms.front().shape(), terms.front().dtype(), gpu);
}

/// One communicator for all the GPUs that have had terms, since each takes much memory.
class LocalCommunicator {
 public:
  static LocalCommunicator& instance() {
    static Immortal<LocalCommunicator> communicator;
    return communicator.value;
  }

  Array try_sum(std::span<const Array> terms, Device home) {
    const std::scoped_lock lock(mutex_);
    if (bans_ > 0 || !try_to_include(terms, home)) return {};
    const auto root = static_cast<int>(std::ranges::find(gpus_, home.index()) - gpus_.begin());
    std::vector<nccl::Operation> operations;
    for (const int gpu : gpus_) {
      const Array term = term_on(gpu_numbered(gpu), terms);
      operations.push_back({nccl::Operation::Kind::reduce, term, {}, record_beside(term), root});
    }
    Array sum = operations[root].destination = operations[root].source;
    try {
      communicator_->start(std::move(operations));
      await_nccl([&] { return communicator_->try_to_hand_over(); });
    } catch (const Error&) {
      give_up();
      throw;
    }
    return sum;
  }

  void ban() {
    const std::scoped_lock lock(mutex_);
    drain();
    ++bans_;
  }
  void lift_ban() {
    const std::scoped_lock lock(mutex_);
    --bans_;
  }

 private:
  /// Waits for the sums in flight, which the GPUs' own streams follow.
  void drain() const {
    for (const int gpu : gpus_) {
      const EventHandle end = backend_of(gpu_numbered(gpu)).record();
      await_nccl([&] { return end->is_reached(); });
    }
  }

  void give_up() {
    communicator_.reset();
    gpus_.clear();
    ++bans_;
  }

  bool try_to_include(std::span<const Array> terms, Device home) {
    std::vector<int> gpus = gpus_;
    const auto include = [&](Device gpu) {
      if (std::ranges::count(gpus, gpu.index()) == 0) gpus.push_back(gpu.index());
    };
    include(home);
    for (const Array& term : terms) include(term.device());
    if (gpus == gpus_) return true;
    drain();
    communicator_.reset();
    try {
      const nccl::Library& library = nccl::library();
      communicator_.reset(
          library.connect(library.make_id(), static_cast<int>(gpus.size()), 0, gpus).release());
      await_nccl([&] { return communicator_->is_idle(); });
    } catch (const Error& reason) {
      warn(fmt::format("sums between this process's GPUs take a slower path: {}", reason.what()));
      give_up();
      return false;
    }
    gpus_ = std::move(gpus);
    return true;
  }

  std::mutex mutex_;
  int bans_ = 0;
  std::vector<int> gpus_;  ///< In the order of their ranks.
  nccl::CommunicatorHandle communicator_;
};

bool are_distinct_gpus(std::span<const Array> terms, Device home) {
  std::set<int> seen{home.index()};
  return home.kind() == Device::Kind::cuda && std::ranges::all_of(terms, [&](const Array& term) {
           return term.device().kind() == Device::Kind::cuda &&
                  seen.insert(term.device().index()).second;
         });
}

/// Returns an undefined array if NCCL is not to be used.
Array try_sum_by_nccl(std::span<const Array> terms, Device home) {
  const Array& first = terms.front();
  home = resolve(home);
  // One term is only a copy.
  if (terms.size() < 2 || size_of(first.dtype()) < 4 || !are_distinct_gpus(terms, home)) return {};
  if (environment_number("LOCKSTEP_NCCL") == 0) return {};
  for (const Array& term : terms) {
    if (term.shape() != first.shape() || term.dtype() != first.dtype()) {
      fail("sum_across_devices: one term is {} {} and another {} {}", first.dtype(), first.shape(),
           term.dtype(), term.shape());
    }
  }
  return LocalCommunicator::instance().try_sum(terms, home);
}

}  // namespace

Array sum_across_devices(std::span<const Array> terms, Device home) {
  if (Array sum = try_sum_by_nccl(terms, home); sum.defined()) return sum;
  Array sum = terms[0].to(home);
  for (const Array& term : terms.subspan(1)) {
    map_into("sum_across_devices", sum, functor::Add{}, sum, term.to(home));
  }
  return sum;
}

ReplicaSumBan::ReplicaSumBan() { LocalCommunicator::instance().ban(); }
ReplicaSumBan::~ReplicaSumBan() { LocalCommunicator::instance().lift_ban(); }

}  // namespace lockstep::detail
