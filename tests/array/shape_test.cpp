#include <lockstep/array/device.h>
#include <lockstep/array/shape.h>

#include "support/expect.h"

namespace lockstep {
namespace {

TEST(Shape, EditsGiveNewShapes) {
  const Shape shape{2, 3, 4};
  EXPECT_EQ(shape.numel(), 24);
  EXPECT_EQ(shape.with(1, 7), (Shape{2, 7, 4}));
  EXPECT_EQ(shape.inserted(0, 9), (Shape{9, 2, 3, 4}));
  EXPECT_EQ(shape.inserted(3, 9), (Shape{2, 3, 4, 9}));
  EXPECT_EQ(shape.erased(1), (Shape{2, 4}));
  EXPECT_EQ(Shape{}.numel(), 1);
}

TEST(Shape, RefusesWhatIsOutOfRange) {
  EXPECT_ERROR((Shape{2, 3}[2]), "[2, 3]", "dimension 2");
  EXPECT_ERROR((Shape{1, 1, 1, 1, 1, 1, 1, 1, 1}), "limit is 8");
}

TEST(Device, ParsesAndPrintsItsName) {
  for (const char* name : {"cpu", "cpu:3", "cuda", "cuda:10"}) {
    EXPECT_EQ(to_string(Device(name)), name);
  }
  EXPECT_NE(Device("cpu"), Device("cpu:0"));
  for (const char* name : {"gpu", "cpu:", "cpu:-1", "cuda:1x"}) EXPECT_ERROR(Device{name}, name);
}

}  // namespace
}  // namespace lockstep
