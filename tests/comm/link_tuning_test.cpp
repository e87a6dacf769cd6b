// The choice of a link's settings, on models of links that this machine does not have.
#include <lockstep/comm/mpi/link_tuning.h>

#include "support/expect.h"

namespace lockstep::test {
namespace {

struct ModelLink {
  detail::LinkTuning tuning() {
    return detail::choose_tuning([this](std::size_t bytes, std::size_t message_bytes) {
      bytes_moved += bytes;
      const double each = message_bytes > (64 << 10) ? rendezvous_seconds : eager_seconds;
      return static_cast<double>(bytes) *
             (1 / bytes_per_second + each / static_cast<double>(message_bytes));
    });
  }

  double bytes_per_second;
  double eager_seconds;  ///< For each message.
  double rendezvous_seconds;
  std::size_t bytes_moved = 0;
};

TEST(LinkTuning, ASlowLinkKeepsShortMessagesAndIsHardlyMeasured) {
  ModelLink ethernet{125e6, 10e-6, 10e-6};
  const detail::LinkTuning tuning = ethernet.tuning();
  EXPECT_EQ(tuning.message_bytes, 63 << 10);
  EXPECT_EQ(tuning.longest_sleep, detail::usual_sleep);
  EXPECT_LE(ethernet.bytes_moved, 256 << 10);
}

TEST(LinkTuning, AFastFabricGetsLongMessagesAndShortSleeps) {
  const detail::LinkTuning tuning = ModelLink{25e9, 8e-6, 10e-6}.tuning();
  EXPECT_EQ(tuning.message_bytes, 1 << 20);
  EXPECT_LT(tuning.longest_sleep.count(), 60e-6);
}

TEST(LinkTuning, ASlowRendezvousKeepsMessagesEager) {
  EXPECT_EQ((ModelLink{1.25e9, 5e-6, 500e-6}.tuning().message_bytes), 63 << 10);
}

}  // namespace
}  // namespace lockstep::test
