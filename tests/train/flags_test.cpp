#include <vector>

#include <lockstep/train/cli/flags.h>

#include "support/expect.h"

namespace lockstep::train {
namespace {

auto parse_words(std::vector<const char*> words, const Options& defaults,
                 const std::vector<Flag>& own = {}) {
  words.insert(words.begin(), "bin/program");
  return detail::parse_flags(static_cast<int>(words.size()), words.data(), "Trains.", defaults,
                             own);
}

Options parse(const std::vector<const char*>& words, const Options& defaults = {}) {
  return std::get<Options>(parse_words(words, defaults));
}

TEST(Flags, SetTheirOptions) {
  const Options options =
      parse({"--data=[a, b]", "--epochs=2", "--steps", "010", "--batch-size=3", "--lr=1e-2",
             "--schedule=constant", "--dropout=0.25", "--seed=18446744073709551615", "--no-shuffle",
             "--no-eval", "--threads=9", "--threads=4", "--device=cpu", "--init", "[in,it]",
             "--save=out", "--report=json"});
  EXPECT_EQ(options.data, "[a, b]");
  EXPECT_EQ(options.epochs, 2);
  EXPECT_EQ(options.steps, 10);
  EXPECT_EQ(options.batch_size, 3);
  EXPECT_EQ(options.lr, 0.01);
  EXPECT_EQ(options.schedule, ScheduleKind::constant);
  EXPECT_EQ(options.dropout, 0.25);
  EXPECT_EQ(options.seed, UINT64_MAX);
  EXPECT_FALSE(options.shuffle);
  EXPECT_FALSE(options.eval);
  EXPECT_EQ(options.threads, 4);
  EXPECT_EQ(options.init, "[in,it]");
  EXPECT_EQ(options.save, "out");
  EXPECT_EQ(options.report, "json");
}

TEST(Flags, ALengthReplacesTheDefaultOfTheOtherKind) {
  EXPECT_EQ(parse({}, {.epochs = 5}).epochs, 5);
  EXPECT_EQ(parse({"--steps=9"}, {.epochs = 5}).epochs, std::nullopt);
  EXPECT_EQ(parse({"--epochs=9"}, {.steps = 5}).steps, std::nullopt);
}

TEST(Flags, RefuseBadValuesByName) {
  const std::vector<std::pair<const char*, std::vector<const char*>>> bad_values{
      {"--epochs", {"-1", "1.5", "five", "99999999999999999999"}},
      {"--steps", {"-1", "1e3", "0x10"}},
      {"--batch-size", {"0", "12x"}},
      {"--lr", {"-0.1", "nan", "inf", "1e99", "0,001"}},
      {"--dropout", {"1", "-0.1", "nan"}},
      {"--seed", {"-1", "18446744073709551616"}},
      {"--threads", {"0", "100000"}},
      {"--schedule", {"linear"}},
      {"--device", {"gpu", "cuda:999", "cpu,cpu"}},
      {"--save", {""}}};
  for (const auto& row : bad_values) {
    for (const char* value : row.second) EXPECT_ERROR(parse({row.first, value}), row.first, value);
  }
  EXPECT_ERROR(parse({"--epoch", "1"}), "--epoch", "--help");
  EXPECT_ERROR(parse({"--lr"}), "--lr");
  EXPECT_ERROR(parse({"stray"}), "stray");
}

TEST(Flags, APathIsNeverTheNextFlag) {
  for (const char* flag :
       {"--save", "--report", "--trace", "--metrics", "--checkpoint-dir", "--data", "--init"}) {
    EXPECT_ERROR(parse({"--no-shuffle", flag, "--no-eval"}), flag, "./--no-eval");
  }
  EXPECT_ERROR(parse({"--save=", "--lr=1"}), "--save", "looks like a flag");
  EXPECT_ERROR(parse({"--save", "-h"}), "--save", "looks like a flag");
  EXPECT_EQ(parse({"--save=--odd", "--no-eval"}).save, "--odd");
  EXPECT_EQ(parse({"--save", "./--odd"}).save, "./--odd");

  std::filesystem::path model;
  std::string prompt;
  const std::vector<Flag> own{{"--model", &model, ""}, {"--prompt", &prompt, ""}};
  EXPECT_ERROR(parse_words({"--model", "--no-eval"}, {}, own), "--model", "looks like a flag");
  parse_words({"--prompt", "--save", "--no-eval"}, {}, own);
  EXPECT_EQ(prompt, "--save");
}

TEST(Flags, OfTheProgramSetItsVariables) {
  bool tied = false;
  std::int64_t layers = 4321;
  double decay = 0.5;
  std::string name = "none";
  std::filesystem::path model;
  const std::vector<Flag> own{{"--tied", &tied, ""},
                              {"--layers", &layers, "How deep"},
                              {"--decay", &decay, ""},
                              {"--seed", &name, ""},
                              {"--model", &model, ""}};
  const std::string help = std::get<detail::Help>(parse_words({"-h"}, {}, own)).text;
  for (const char* text : {"--layers N", "4321", "How deep"}) {
    EXPECT_NE(help.find(text), std::string::npos) << help;
  }

  const auto parsed = parse_words(
      {"--tied", "--layers=-010", "--decay=1e-2", "--seed=[a,b]", "--model=a b", "--lr=2"}, {},
      own);
  EXPECT_EQ(std::tie(tied, layers, decay, name, model),
            std::tuple(true, -10, 0.01, "[a,b]", "a b"));
  EXPECT_EQ(std::get<Options>(parsed).lr, 2);

  EXPECT_ERROR(parse_words({"--layers=1.5"}, {}, own), "--layers", "1.5");
  EXPECT_ERROR(parse_words({"--decay=nan"}, {}, own), "--decay", "nan");
  EXPECT_ERROR(parse_words({}, {}, {{"layers", &layers, ""}}), "'layers' does not start");
}

TEST(Flags, HelpShowsTheProgramsOwnDefaults) {
  const std::string help = std::get<detail::Help>(parse_words({"-h"}, {.batch_size = 77})).text;
  EXPECT_TRUE(help.starts_with("Trains.\nUsage: program ")) << help;
  EXPECT_NE(help.find("77"), std::string::npos) << help;
}

}  // namespace
}  // namespace lockstep::train
