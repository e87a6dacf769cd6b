#include <lockstep/lockstep.h>

#include "counting.h"
#include "files/scratch.h"
#include "support/expect.h"

namespace lockstep::train {
namespace {

namespace fs = std::filesystem;

struct Outputs : testing::Test {
  /// A whole run of one step.
  void run_with(Options options) {
    options.steps = 1;
    train::Run run(options, model, wrapper, optimizer, std::make_shared<Counting>(5));
    while (run.next_step()) run.record(ones({}), 1);
    run.finish();
  }

  /// Whether each kind of output is refused under each name for `file`, and leaves it as it was.
  void expect_spared(const fs::path& file, const Options& options, const char* reason) {
    const std::string before = test::read_file(file);
    const test::Scratch elsewhere;
    fs::create_symlink(file, elsewhere / "symbolic");
    fs::create_hard_link(fs::canonical(file), elsewhere / "metrics.jsonl");
    fs::create_directory_symlink(file.parent_path(), elsewhere / "folder");
    for (const fs::path& name :
         {file, fs::relative(file), elsewhere / "symbolic", elsewhere / "metrics.jsonl",
          elsewhere / "folder" / file.filename()}) {
      for (const auto output : {&Options::save, &Options::report, &Options::trace}) {
        Options changed = options;
        changed.*output = name;
        EXPECT_ERROR(run_with(changed), name.string(), reason);
      }
    }
    Options changed = options;
    changed.metrics = elsewhere.path();
    EXPECT_ERROR(run_with(changed), "--metrics", reason);
    EXPECT_EQ(test::read_file(file), before);
  }

  nn::Linear model{2, 2};
  DistributedDataParallel wrapper{model};
  optim::Sgd optimizer{model.parameters(), {}};
  test::Scratch scratch;
};

TEST_F(Outputs, SpareTheDataAndTheStartingWeights) {
  const fs::path text = scratch.write("text", "words");
  expect_spared(text, {.data = text}, "file of --data");
  save_safetensors(scratch / "start", model.state_dict());
  expect_spared(scratch / "start", {.init = scratch / "start"}, "file of --init");
}

TEST_F(Outputs, SpareTheFilesInAFolderOfData) {
  const Options options{.data = scratch / "data/"};
  expect_spared(scratch.write("data/raw/images", "pixels"), options, "folder of --data");
  fs::create_symlink(scratch.write("cache/blob", "labels"), scratch / "data/labels");
  expect_spared(scratch / "cache/blob", options, "folder of --data");
  save_safetensors(scratch / "data/rows.safetensors", {{"rows", Array::zeros({2})}});
  expect_spared(scratch / "data/rows.safetensors", options, "folder of --data");
}

TEST_F(Outputs, SpareSavedStates) {
  const Options options{.checkpoint_dir = scratch / "states"};
  run_with(options);
  const fs::path state = scratch / "states/step-000000001";
  expect_spared(state / "model.safetensors", options, "saved state");
  EXPECT_ERROR(run_with({.report = state / "new", .checkpoint_dir = scratch / "states"}),
               "saved state");
  EXPECT_ERROR(run_with({.report = scratch / "states/lock", .checkpoint_dir = scratch / "states"}),
               "--checkpoint-dir");
  EXPECT_ERROR(run_with({.save = state / "model.safetensors"}), "saved state");
  EXPECT_ERROR(run_with({.trace = state / "manifest.json"}), "saved state");
}

TEST_F(Outputs, SpareEachOther) {
  const fs::path file = scratch / "file";
  fs::create_symlink("file", scratch / "dangling");
  EXPECT_ERROR(run_with({.save = file, .report = scratch / "dangling"}), "--report", "--save");
  EXPECT_ERROR(run_with({.report = file, .trace = scratch / "./file"}), "--trace", "--report");
  EXPECT_ERROR(run_with({.save = scratch / "metrics.jsonl", .metrics = scratch.path()}),
               "--metrics", "--save");
  EXPECT_ERROR(run_with({.save = file, .metrics = file / "inner/"}), "--metrics makes a folder");
  EXPECT_FALSE(fs::exists(file));
}

TEST_F(Outputs, MayShareAFolderWithTheDataAndStatesAndReplaceTheirOwn) {
  scratch.write("images", "pixels");
  const Options options{.data = scratch.path(),
                        .save = scratch / "weights",
                        .report = scratch.write("report", ""),
                        .metrics = scratch.path(),
                        .checkpoint_dir = scratch.path(),
                        .trace = scratch / "trace"};
  run_with(options);
  EXPECT_NO_THROW(run_with(options));
  EXPECT_EQ(load_safetensors_metadata(options.save).at("format"), "pt");
  EXPECT_NO_THROW(run_with({.data = "/dev", .report = "/dev/null", .trace = "/dev/null"}));
}

TEST_F(Outputs, SpareWhatAProgramsOwnFlagsName) {
  scratch.write("model/config.json", "{}");
  const std::string folder = scratch / "model";
  const std::string weights = scratch / "model/model.safetensors";
  const std::string tuned = scratch / "model/tuned.safetensors";
  for (const std::string& file : {weights, tuned}) save_safetensors(file, model.state_dict());

  const auto body_runs = [](const std::string& own, const char* flag, const std::string& output) {
    const std::vector words{"program", "--model", own.c_str(), flag, output.c_str()};
    fs::path path;
    bool has_run = false;
    const int code = run_program(
        5, words.data(),
        {.body = [&](const Options&) { has_run = true; }, .flags = {{"--model", &path, ""}}});
    EXPECT_EQ(code, has_run ? 0 : 1);
    return has_run;
  };
  EXPECT_FALSE(body_runs(weights, "--save", weights));
  EXPECT_FALSE(body_runs(folder, "--save", weights));
  EXPECT_FALSE(body_runs(folder, "--report", folder + "/config.json"));
  EXPECT_TRUE(body_runs(folder, "--save", tuned));
  EXPECT_TRUE(body_runs(folder, "--metrics", folder));
}

}  // namespace
}  // namespace lockstep::train
