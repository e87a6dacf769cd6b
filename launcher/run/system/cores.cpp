#include <sched.h>

#include <cstdlib>
#include <map>

#include <lockstep/launcher/run/system/cores.h>
#include <lockstep/launcher/run/system/text_files.h>

namespace lockstep::launcher {
namespace {

/// The processors of each core, in order of socket and core.
std::vector<std::vector<int>> allowed_processors_by_core() {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return {};
  std::map<std::pair<int, int>, std::vector<int>> places;
  for (int processor = 0; processor < CPU_SETSIZE; ++processor) {
    if (!CPU_ISSET(processor, &allowed)) continue;
    const auto first_number = [&](const char* file, int otherwise) {
      const std::string text =
          read_text(fmt::format("/sys/devices/system/cpu/cpu{}/topology/{}", processor, file));
      return text.empty() ? otherwise : std::stoi(text);
    };
    const int socket = first_number("physical_package_id", 0);
    places[{socket, first_number("thread_siblings_list", processor)}].push_back(processor);
  }
  std::vector<std::vector<int>> cores;
  cores.reserve(places.size());
  for (auto& [place, processors] : places) cores.push_back(std::move(processors));
  return cores;
}

}  // namespace

std::vector<std::vector<int>> share_out_processors(int ranks) {
  std::vector<std::vector<int>> pieces = allowed_processors_by_core();
  if (std::ssize(pieces) < ranks) {
    for (const std::vector<int>& core : std::exchange(pieces, {})) {
      for (const int processor : core) pieces.push_back({processor});
    }
  }
  if (std::ssize(pieces) < ranks) return {};
  std::vector<std::vector<int>> shares(static_cast<std::size_t>(ranks));
  for (std::size_t index = 0; index < pieces.size(); ++index) {
    std::vector<int>& share = shares[index * shares.size() / pieces.size()];
    share.insert(share.end(), pieces[index].begin(), pieces[index].end());
  }
  return shares;
}

void bind_to(const std::vector<int>& processors) {
  cpu_set_t chosen;
  CPU_ZERO(&chosen);
  for (const int processor : processors) CPU_SET(processor, &chosen);
  sched_setaffinity(0, sizeof chosen, &chosen);  // Where that is denied, the rank runs unbound.
}

}  // namespace lockstep::launcher
