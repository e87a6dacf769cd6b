#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include <lockstep/comm/control/rpc.h>
#include <lockstep/comm/watchdog/terms.h>

namespace lockstep::detail::watchdog {

/// Where a coordinator may be reached.
struct CoordinatorAddress {
  int rank = 0;
  std::vector<std::string> addresses;
};

/// A rank's connection to one coordinator, at whichever of its addresses answers first.
class CoordinatorLink {
 public:
  CoordinatorLink(EventLoop&, CoordinatorAddress, const Secret&, const AwakeClock&);
  CoordinatorLink(const CoordinatorLink&) = delete;
  CoordinatorLink& operator=(const CoordinatorLink&) = delete;

  void send(const std::string& report);
  void hang_up();

  const CoordinatorAddress& post() const { return post_; }
  bool is_closed() const { return attempts_left_ == 0; }
  bool is_dismissed() const { return is_dismissed_; }
  double silence() const { return clock_.now() - heard_; }
  std::uint64_t answered() const { return answered_; }  ///< The number of a report.

 private:
  void choose(std::size_t attempt);
  void take_orders(const std::string& text);

  CoordinatorAddress post_;
  const AwakeClock& clock_;
  std::vector<std::shared_ptr<Stream>> attempts_;
  std::size_t attempts_left_;
  std::shared_ptr<Stream> stream_;
  std::string first_report_;
  double heard_;
  std::uint64_t answered_ = 0;
  bool is_dismissed_ = false;
};

}  // namespace lockstep::detail::watchdog
