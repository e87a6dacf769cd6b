#include <gtest/gtest.h>

#include <cmath>

#include <lockstep/train/core/checksum.h>
#include <lockstep/train/logging/run_log.h>

namespace lockstep::detail {
namespace {

TEST(Report, HasTheSteadyMedianAndTheLargestPeak) {
  EXPECT_EQ(to_json({.losses = {2.5, 0.5},
                     .step_seconds = {9, 4, 1, 2, 3},
                     .time = TimeSplit{2, 0.25, 0.125},
                     .test = {{"loss", {6, 4}}, {"accuracy", {1, 4}}},
                     .peak_rss_kib = {1024, 2560},
                     .parameter_checksums = {7, 7},
                     .costs = {2, 1, 0.75}}),
            R"({"ranks":2,"step_ms":2500.0,"compute_ms":2000.0,"communication_ms":250.0,)"
            R"("waiting_ms":125.0,"peak_rss_mb":2.5,"test_loss":1.5,"test_accuracy":0.25,)"
            R"("restarts":2,"steps_redone":1,"useful_share":0.75,)"
            R"("parameter_checksums":[7,7],"losses":[2.5,0.5]})"
            "\n");
}

TEST(Report, WhatIsUnknownOrNotFiniteIsNull) {
  EXPECT_EQ(to_json({.losses = {NAN, INFINITY}, .peak_rss_kib = {0}}),
            R"({"ranks":1,"step_ms":null,"compute_ms":null,"communication_ms":null,)"
            R"("waiting_ms":null,"peak_rss_mb":0.0,"test_loss":null,"test_accuracy":null,)"
            R"("restarts":0,"steps_redone":0,"useful_share":1.0,)"
            R"("parameter_checksums":[],"losses":[null,null]})"
            "\n");
}

TEST(Report, TheChecksumIsTheCrcOfAllTheBytes) {
  const auto bytes = [](std::string_view text) {
    return Tensor(Array::from_vector<std::uint8_t>({text.begin(), text.end()}, {std::ssize(text)}));
  };
  EXPECT_EQ(checksum({bytes("1234"), bytes(""), bytes("56789")}), 0xcbf43926);
}

}  // namespace
}  // namespace lockstep::detail
