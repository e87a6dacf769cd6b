#include <lockstep/nn/schedule.h>

#include "support/expect.h"

namespace lockstep::optim {
namespace {

TEST(Schedules, StepsAndWarmUpMultiply) {
  const Schedule schedule = with_warmup(step_schedule(8, 3, 0.5), 4);
  std::vector<double> rates(7);
  for (int step = 0; step < 7; ++step) rates[step] = schedule(step);
  EXPECT_EQ(rates, (std::vector<double>{2, 4, 6, 4, 4, 4, 2}));
  EXPECT_ERROR(step_schedule(1, 0), "step_size", "0");
}

TEST(Schedules, APlateauLowersTheRateThroughResumes) {
  const PlateauOptions options{
      .factor = 0.5, .patience = 1, .threshold = 0.1, .cooldown = 1, .min_lr = 0.3};
  auto state = ReduceLROnPlateau(1, options).state_dict();
  std::vector<double> rates;
  for (const double metric : {10.0, 9.5, 8.0, 7.9, 7.8, 9.0, 9.0, 9.0, 1.0}) {
    ReduceLROnPlateau plateau(1, options);
    plateau.load_state_dict(state);
    plateau.step(metric);
    rates.push_back(plateau.lr());
    state = plateau.state_dict();
  }
  EXPECT_EQ(rates, (std::vector{1.0, 1.0, 1.0, 1.0, 0.5, 0.5, 0.5, 0.3, 0.3}));
}

}  // namespace
}  // namespace lockstep::optim
