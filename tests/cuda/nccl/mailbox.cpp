#include "mailbox.h"

#include <fstream>
#include <sstream>

namespace nccl_host {

namespace fs = std::filesystem;

Mailbox::Mailbox(const std::string& id, int ranks, int rank)
    : prefix_(fs::temp_directory_path() / ("nccl-host-" + id)),
      rank_(rank),
      sent_(ranks),
      received_(ranks) {}

void Mailbox::post(const Ticket& ticket, const std::string& bytes) {
  const fs::path draft = ticket.string() + ".draft";
  std::ofstream(draft, std::ios::binary) << bytes;
  fs::rename(draft, ticket);
}

std::optional<std::string> Mailbox::collect(const Ticket& ticket) {
  const std::ifstream file(ticket, std::ios::binary);
  if (!file) return std::nullopt;
  std::ostringstream bytes;
  bytes << file.rdbuf();
  fs::remove(ticket);
  return bytes.str();
}

void Mailbox::withdraw() const {
  for (int peer = 0; peer < std::ssize(sent_); ++peer) {
    for (int number = 0; number < sent_[peer]; ++number) fs::remove(ticket(rank_, peer, number));
  }
}

Mailbox::Ticket Mailbox::ticket(int from, int to, int number) const {
  return prefix_ + "-" + std::to_string(from) + "-" + std::to_string(to) + "-" +
         std::to_string(number);
}

}  // namespace nccl_host
