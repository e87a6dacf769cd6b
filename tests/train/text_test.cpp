#include <array>

#include <lockstep/train/text.h>

#include "files/scratch.h"
#include "support/expect.h"

namespace lockstep::train {
namespace {

TEST(Text, HoldsOutTheLastTenthOfItsWindows) {
  std::string bytes;
  for (int byte = 255; bytes.size() < 20 * 3 + 2; --byte) bytes += static_cast<char>(byte);
  const test::Scratch scratch;
  const auto file = scratch.write("text", bytes);
  const auto training = load_text(file, Split::train, 3);
  const auto held_out = load_text(file, Split::test, 3);
  EXPECT_EQ(training->size(), 18);
  EXPECT_EQ(held_out->size(), 2);

  const Batch batch = training->batch(std::array<std::int64_t, 2>{17, 0});
  EXPECT_EQ(batch.inputs.to_vector<int>(), (std::vector{204, 203, 202, 255, 254, 253}));
  EXPECT_EQ(batch.targets.to_vector<int>(), (std::vector{203, 202, 201, 254, 253, 252}));
  EXPECT_EQ(held_out->batch(std::array<std::int64_t, 1>{0}).inputs.to_vector<int>(),
            (std::vector{201, 200, 199}));
  EXPECT_EQ(training->batch({}).targets.shape(), (Shape{0, 3}));
}

TEST(Text, RefusesWhatCannotBeTrainedOn) {
  const test::Scratch scratch;
  EXPECT_ERROR(load_text(scratch.write("short", "abcdef"), Split::train, 3), "short", "6 bytes",
               "7");
  EXPECT_ERROR(load_text(scratch.write("packed", "\x1f\x8b......"), Split::train, 3), "gzipped");
  EXPECT_ERROR(load_text(scratch / "absent", Split::train, 3), "absent");
}

}  // namespace
}  // namespace lockstep::train
