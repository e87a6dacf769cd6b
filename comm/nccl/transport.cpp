#include <algorithm>
#include <array>
#include <atomic>
#include <optional>
#include <string>

#include <lockstep/base/environment.h>
#include <lockstep/base/fail.h>
#include <lockstep/comm/nccl/transport.h>

namespace lockstep::detail {
namespace {

/// Whether every rank says yes. It returns on none before all have come.
bool is_unanimous(Link& link, bool yes) {
  for (int distance = 1; distance < link.size(); distance *= 2) {
    const Message heard{(link.rank() - distance + link.size()) % link.size(), pack(false)};
    link.exchange(std::array{Message{(link.rank() + distance) % link.size(), pack(yes)}},
                  {&heard, 1});
    yes = yes && unpack<bool>(heard.array);
  }
  return yes;
}

/// What a rank tells the others before they form a team.
struct Candidate {
  nccl::GpuUuid gpu{};
  std::array<char, 256> obstacle{};  ///< Why it cannot use NCCL, or empty.
};

Candidate candidate_for(int gpu, bool enabled) {
  Candidate candidate;
  try {
    if (!enabled) fail("LOCKSTEP_NCCL is 0");
    candidate.gpu = nccl::library().uuid_of(gpu);
  } catch (const Error& reason) {
    std::string_view(reason.what()).copy(candidate.obstacle.data(), candidate.obstacle.size() - 1);
  }
  return candidate;
}

std::optional<std::string> find_obstacle(const Link& link, std::span<const Candidate> candidates) {
  std::map<nccl::GpuUuid, int> users;
  for (int rank = 0; rank < link.size(); ++rank) {
    const Candidate& candidate = candidates[rank];
    if (candidate.obstacle.front() != '\0') {
      return fmt::format("{} has no NCCL ({})", link.name_of(rank), candidate.obstacle.data());
    }
    const int first = users.try_emplace(candidate.gpu, rank).first->second;
    if (first != rank) {
      return fmt::format("{} and {} share a GPU, which NCCL does not allow", link.name_of(first),
                         link.name_of(rank));
    }
  }
  return std::nullopt;
}

/// Every rank calls this, so that all know the warning has been given, whichever group is next.
void warn_once_of_staging(const Link& link, const std::string& obstacle) {
  static std::atomic<bool> warned = false;
  if (warned.exchange(true) || link.rank() != 0) return;
  warn(fmt::format("{}, so collectives on GPUs take a slower path through the host", obstacle));
}

}  // namespace

NcclTeam::NcclTeam(Link& link, int gpu) : link_(link) {
  const nccl::Library& library = nccl::library();
  const nccl::UniqueId id =
      all_gather_values(link, link.rank() == 0 ? library.make_id() : nccl::UniqueId{}).front();
  in_turn([&] {
    communicator_.reset(library.connect(id, link.size(), link.rank(), {&gpu, 1}).release());
  });
}

void NcclTeam::run(std::vector<nccl::Operation> operations) {
  const EventHandle ready = operations.empty() ? nullptr : operations.back().ready;
  in_turn([&] { communicator_->start(std::move(operations)); });
  wait(ready);  // It has long been reached, but a kernel before it may have failed.
}

void NcclTeam::in_turn(const std::function<void()>& start) {
  // A rank that kept its turn while it waited for another's could block that one's owner.
  std::optional<nccl::Lock> turn;
  link_.wait_until([&] {
    if (!is_unanimous(link_, turn.emplace().is_held())) turn.reset();
    return turn.has_value();
  });
  start();
  link_.wait_until([&] { return communicator_->is_idle(); });
  // NCCL may still be sending for a rank whose stream has drained. Past this point it is not, so
  // that rank may abort its communicator, or exit.
  is_unanimous(link_, true);
}

NcclTeam* NcclTeams::find(const Agreement& agreement) {
  if (!agreement.gpus || link_.size() == 1) return nullptr;
  const auto [entry, is_new] = teams_.try_emplace(agreement.gpus->digest);
  const int gpu = agreement.gpus->own;
  if (is_new && all_can_join(gpu)) entry->second = std::make_unique<NcclTeam>(link_, gpu);
  return entry->second.get();
}

bool NcclTeams::all_can_join(int gpu) const {
  const auto obstacle =
      find_obstacle(link_, all_gather_values(link_, candidate_for(gpu, enabled_)));
  if (obstacle) warn_once_of_staging(link_, *obstacle);
  return !obstacle;
}

}  // namespace lockstep::detail
