#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace nccl_host {

/// One rank's messages, in order for each peer. Each is a file until it has been read.
class Mailbox {
 public:
  /// Names a message before it exists.
  using Ticket = std::filesystem::path;

  Mailbox(const std::string& id, int ranks, int rank);

  Ticket next_to(int peer) { return ticket(rank_, peer, sent_.at(peer)++); }
  Ticket next_from(int peer) { return ticket(peer, rank_, received_.at(peer)++); }

  static void post(const Ticket&, const std::string& bytes);
  static std::optional<std::string> collect(const Ticket&);
  /// Withdraws what has not been read yet, as when a communicator is aborted.
  void withdraw() const;

 private:
  Ticket ticket(int from, int to, int number) const;

  std::string prefix_;
  int rank_;
  std::vector<int> sent_;
  std::vector<int> received_;
};

}  // namespace nccl_host
