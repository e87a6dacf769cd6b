#include <fmt/core.h>

#include <cmath>
#include <vector>

#include <lockstep/train/logging/event_file.h>
#include <lockstep/train/metrics.h>

#include "files/scratch.h"
#include "support/expect.h"

namespace lockstep::train {
namespace {

namespace fs = std::filesystem;

std::string lines_without_times(const fs::path& folder) {
  std::string text = test::read_file(folder / "metrics.jsonl");
  for (std::size_t at = 0; (at = text.find(",\"time\":")) != std::string::npos;) {
    text.erase(at, text.find('}', at) - at);
  }
  return text;
}

/// Those of earlier starts are empty.
std::string only_event_file(const fs::path& folder) {
  std::vector<fs::path> found;
  for (const fs::path& path : fs::directory_iterator(folder)) {
    if (path.extension() == ".lockstep" && !fs::is_empty(path)) found.push_back(path);
  }
  EXPECT_EQ(found.size(), 1);
  return test::read_file(found.at(0));
}

std::string in_hex(std::string_view bytes) {
  std::string text;
  for (const unsigned char byte : bytes) text += fmt::format("{:02x}", byte);
  return text;
}

TEST(Metrics, EachValueIsALineOfJsonAtOnce) {
  const test::Scratch scratch;
  const fs::path folder = scratch / "runs/first";
  Metrics metrics(folder);
  metrics.write(0, "007", 0.1);
  metrics.write(1, "é \"\n", NAN);
  metrics.write(2, "up", HUGE_VAL);
  metrics.write(3, "down", -HUGE_VAL);
  EXPECT_EQ(lines_without_times(folder), R"({"step":0,"name":"007","value":0.1}
{"step":1,"name":"é \"\n","value":"NaN"}
{"step":2,"name":"up","value":"Infinity"}
{"step":3,"name":"down","value":"-Infinity"}
)");
  const std::string events = only_event_file(folder);
  EXPECT_NE(events.find("down"), std::string::npos);

  const Metrics resumed(folder, 4);
  const std::size_t start = detail::event_file_start(0).size();
  EXPECT_EQ(in_hex(only_event_file(folder).substr(start)), in_hex(events.substr(start)));
}

TEST(Metrics, EventsAreTheBytesThatTensorBoardWrites) {
  // From tensorboard.summary.writer.record_writer.RecordWriter.
  EXPECT_EQ(in_hex(detail::event_file_start(1.5)),
            "1800000000000000a37f4b2209000000000000f83f1a0d627261696e2e4576656e743a322a28646c"
            "0d000000000000003c37b83409000000000000f83f3a020801b718825c");
  EXPECT_EQ(
      in_hex(detail::event_record({.step = 300, .name = "loss", .value = 0.25, .time = 1.5})),
      "1b000000000000001a0d9e1309000000000000f83f10ac022a0d0a0b0a046c6f7373150000803e9908deed");
}

TEST(Metrics, AResumeKeepsEarlierStepsAndForgetsTheRest) {
  const test::Scratch scratch;
  const fs::path theirs = scratch.write("events.out.tfevents.1.host", "theirs");
  {
    Metrics killed(scratch.path());
    killed.write(0, "kept", 1);
    killed.write(2, "lost", 2);
    killed.write(1, "late", 3);
  }
  std::ofstream(scratch / "metrics.jsonl", std::ios::app) << R"({"step":1,"name":"to)";
  Metrics(scratch.path(), 2).write(2, "again", 4);
  EXPECT_EQ(lines_without_times(scratch.path()), R"({"step":0,"name":"kept","value":1.0}
{"step":1,"name":"late","value":3.0}
{"step":2,"name":"again","value":4.0}
)");
  const std::string events = only_event_file(scratch.path());
  for (const char* name : {"kept", "late", "again"}) {
    EXPECT_NE(events.find(name), std::string::npos);
    EXPECT_EQ(events.find(name), events.rfind(name));
  }
  EXPECT_EQ(events.find("lost"), std::string::npos);
  EXPECT_EQ(test::read_file(theirs), "theirs");
  EXPECT_EQ(std::distance(fs::directory_iterator(scratch.path()), {}), 4);
}

TEST(Metrics, LinesThatAreNotItsOwnStay) {
  const test::Scratch scratch;
  const std::string lines = "a note\n{\"epoch\": 1}\r\n";
  const fs::path path = scratch.write("metrics.jsonl", lines);
  testing::internal::CaptureStderr();
  const Metrics metrics(scratch.path());
  EXPECT_NE(testing::internal::GetCapturedStderr().find("2 of its lines"), std::string::npos);
  EXPECT_EQ(test::read_file(path), lines);
}

TEST(Metrics, TheHistorySurvivesAnyLineEnds) {
  for (const char* end : {"\n", "\r\n", "\r"}) {
    const test::Scratch scratch;
    std::string lines = "\xEF\xBB\xBF";  // A byte order mark.
    for (int step = 0; step < 3; ++step) {
      lines += fmt::format(R"({{"step":{0},"name":"n{0}","value":1,"time":2}}{1})", step, end);
    }
    scratch.write("metrics.jsonl", lines);
    Metrics(scratch.path(), 2).write(2, "again", 4);
    const std::string text = lines_without_times(scratch.path());
    EXPECT_EQ(std::ranges::count(text, '\n'), 3);
    for (const std::string& contents : {text, only_event_file(scratch.path())}) {
      for (const char* name : {"n0", "n1", "again"})
        EXPECT_NE(contents.find(name), std::string::npos);
    }
    EXPECT_EQ(text.find("n2"), std::string::npos);
  }
}

TEST(Metrics, ALineBeyondTheLimitsStaysButIsNoMetric) {
  const auto with_field = [](const std::string& field) {
    return R"({"more":)" + field + R"(,"step":5,"name":"x","value":1,"time":2})";
  };
  const auto nested = [&](std::size_t depth) {
    return with_field(std::string(depth - 1, '[') + std::string(depth - 1, ']'));
  };
  const std::string long_line = with_field('"' + std::string(1 << 20, 'x') + '"');
  const std::string beyond = nested(65) + '\n' + long_line + '\n' + nested(200'000);
  const test::Scratch scratch;
  const fs::path path = scratch.write("metrics.jsonl", nested(64) + '\n' + beyond);
  testing::internal::CaptureStderr();
  const Metrics metrics(scratch.path());
  const std::string warning = testing::internal::GetCapturedStderr();
  EXPECT_NE(warning.find("3 of its lines"), std::string::npos) << warning;
  EXPECT_NE(warning.find("64 levels"), std::string::npos) << warning;
  EXPECT_TRUE(test::read_file(path) == beyond + '\n');
}

TEST(Metrics, RefusesWhatCannotBeWritten) {
  const test::Scratch scratch;
  EXPECT_ERROR(Metrics(scratch.write("file", "x")), "file: cannot keep metrics");
  EXPECT_ERROR(Metrics(scratch.path(), -1), "step -1");
  Metrics metrics(scratch.path());
  EXPECT_ERROR(metrics.write(-2, "loss", 1), "step -2", "loss");
  EXPECT_ERROR(metrics.write(0, "", 1), "no name");
  EXPECT_ERROR(metrics.write(0, "caf\xe9", 1), "caf\\xe9", "UTF-8");
}

}  // namespace
}  // namespace lockstep::train
