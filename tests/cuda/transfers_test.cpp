// What a Backend promises about memory that more than one stream touches.
#include <gtest/gtest.h>

#include <lockstep/array/backend/backend.h>

#include "support/devices.h"

namespace lockstep::test {
namespace {

constexpr std::int64_t transferred = 777;

Array filled_with(double value, Device where) {
  return Array::full({transferred}, value, Dtype::float32, where);
}

std::vector<float> copies_of(float value) { return std::vector<float>(transferred, value); }

TEST(DeviceTransfers, UploadsInFlightDoNotShareMemory) {
  const Array host = filled_with(0, Device());
  std::vector<Array> copies;
  for (int value = 0; value < 5; ++value) {
    host.fill_(value);
    copies.push_back(host.to(device(0)));
  }
  for (int value = 0; value < 5; ++value) {
    EXPECT_EQ(copies[value].to_vector<float>(), copies_of(static_cast<float>(value)));
  }
}

TEST(DeviceTransfers, TheHostBorrowsWhatIsReadyAndGivesItBack) {
  const Array array = filled_with(2, device(0));
  detail::Backend& backend = detail::backend_of(device(0));
  const Array borrowed = backend.borrow(array, backend.record());
  EXPECT_EQ(borrowed.to_vector<float>(), copies_of(2));
  borrowed.fill_(3);
  backend.give_back(borrowed, array);
  EXPECT_EQ(array.clone().to_vector<float>(), copies_of(3));
}

TEST(DeviceStreams, ACopyThatNobodyReceivesCorruptsNothing) {
  detail::send(filled_with(1, device(0)), device(1));
  const Array reuse = filled_with(2, device(1));
  synchronize(device(1));
  synchronize(device(0));
  EXPECT_EQ(reuse.to_vector<float>(), copies_of(2));
}

TEST(DeviceStreams, ATransferThatIsStillHeldIsWaitedFor) {
  const detail::Transfer transfer = detail::send(filled_with(4, device(0)), device(1));
  EXPECT_EQ(transfer.receive().clone().to_vector<float>(), copies_of(4));
}

TEST(DeviceTransfers, EmptyingTheCacheSparesWorkThatHasYetToRun) {
  const Array copy = filled_with(5, device(0)).clone();
  empty_cache(device(0));
  EXPECT_EQ(copy.to_vector<float>(), copies_of(5));
}

}  // namespace
}  // namespace lockstep::test
