// The array goes down a tree in chunks, and a rank passes each on while the next arrive. With many
// chunks the tree is a chain, so every link carries the array once. With few, the time to fill the
// chain would count for more, and the tree is binary.
#include <algorithm>
#include <vector>

#include <lockstep/comm/mpi/broadcast.h>

namespace lockstep::detail {

void pipelined_broadcast(MpiLink& link, const Array& array, int root) {
  const int ranks = link.size();
  const std::size_t each = link.message_bytes();
  const std::size_t chunks = (array.nbytes() + each - 1) / each;
  const int fan_out = std::cmp_greater_equal(chunks, ranks) ? 1 : 2;
  const int place = (link.rank() - root + ranks) % ranks;
  const auto rank_at = [&](int other_place) { return (other_place + root) % ranks; };
  const auto bytes_of = [&](std::size_t chunk) {
    return std::min(each, array.nbytes() - chunk * each);
  };

  Transfers receives(link);
  Transfers sends(link);
  constexpr auto ahead = static_cast<std::size_t>(messages_ahead);
  for (std::size_t chunk = 0; chunk < chunks; ++chunk) {
    for (std::size_t next = receives.started(); place > 0 && next < std::min(chunk + ahead, chunks);
         ++next) {
      receives.receive(rank_at((place - 1) / fan_out), array, next * each, bytes_of(next));
    }
    link.wait_until([&] {
      return sends.done(std::max(sends.started(), ahead) - ahead) &&
             (place == 0 || receives.done(chunk + 1));
    });
    for (int child = fan_out * place + 1; child <= fan_out * (place + 1) && child < ranks;
         ++child) {
      sends.send(rank_at(child), array, chunk * each, bytes_of(chunk));
    }
  }
  link.wait_until([&] { return sends.done(); });
}

}  // namespace lockstep::detail
