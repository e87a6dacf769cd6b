#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include <lockstep/launcher/run/job/context.h>

namespace lockstep::launcher {

/// Numbers the connections of agents, in order of arrival.
using MemberId = int;
inline constexpr MemberId own_agent = 0;

struct Member {
  Connection<launch::Order> connection;
  launch::Join join;
  control::HeartbeatTimer heartbeat;
  std::string name;      ///< How messages name it.
  int leave_signal = 0;  ///< Not 0 if it has asked to leave.
};

/// The machines that have joined the job, whether or not they are in its present world.
class Membership {
 public:
  explicit Membership(Context context) : context_(context) {}

  /// Welcomes the machine, or tells it why it does not fit and returns false.
  bool admit(MemberId, Connection<launch::Order>, const launch::Join&);
  /// Null if the machine is not, or no longer, a member.
  Member* find(MemberId);
  void drop(MemberId);
  /// Removes the member, and sends it its exit code and a last message.
  void dismiss(MemberId, int code, const std::string& text);

  int size() const { return static_cast<int>(members_.size()); }
  /// The coordinator's machine first, then by --node-rank and by arrival.
  std::vector<MemberId> in_order() const;
  std::vector<const launch::Join*> joins() const;
  void send_to_all(const launch::Order&);
  void announce(const std::string& text);
  /// Sends the heartbeats that are due, and returns the members whose own have stopped.
  std::vector<MemberId> exchange_heartbeats();

 private:
  std::optional<std::string> objection_to(const launch::Join&) const;
  bool has_namesake(const launch::Join&) const;

  Context context_;
  std::map<MemberId, Member> members_;
};

}  // namespace lockstep::launcher
