// Dynamic majority voting, which keeps two sides of a partition from both going on.
//
// The voters are the machines of the latest Succession. A coordinator that takes over needs more
// than half of them, so the one that wrote the list may go on with half. A new list replaces the
// old only once all its machines have confirmed it, as in Raft's joint consensus: until then some
// of them may still vote by the old one.
#pragma once

#include <launch.pb.h>

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

namespace lockstep::launcher {

class Quorum {
 public:
  /// Takes over another coordinator's list.
  void adopt(const launch::Succession&);
  /// Adds a list of this coordinator's own.
  void propose(const launch::Succession&);
  void confirm(std::uint64_t machine, int serial);
  /// The machine is known to have ended, so no other side can have its vote.
  void note_departure(std::uint64_t machine) { departed_.insert(machine); }

  /// The latest list. Its serial number is 0 if there is none.
  const launch::Succession& latest() const;
  /// Whether this coordinator has yet to lead the machines that it took over.
  bool is_taking_over() const { return !lists_.empty() && lists_.back().is_adopted; }
  /// Why these machines may not go on alone, if so.
  std::optional<std::string> objection_to(const std::vector<const launch::Join*>& present) const;

 private:
  struct List {
    launch::Succession succession;
    bool is_adopted;
  };

  std::vector<List> lists_;
  std::set<std::uint64_t> unconfirmed_;
  std::set<std::uint64_t> departed_;
};

/// Whether the machines of that list could go on without its coordinator.
bool allows_takeover(const launch::Succession&, int min_machines);

}  // namespace lockstep::launcher
