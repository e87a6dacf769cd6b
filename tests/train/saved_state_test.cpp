#include <set>

#include <lockstep/lockstep.h>

#include "files/scratch.h"
#include "support/expect.h"
#include "support/fixture_path.h"

namespace lockstep::train {
namespace {

namespace fs = std::filesystem;

struct Saving : testing::Test {
  /// One job, which saves the square of each of these steps. Gives what it resumed with, or -1.
  std::int64_t job(std::initializer_list<int> steps = {}) const {
    SavedState saved(folder, {.keep = 2});
    std::int64_t square = -1;
    saved.add("square", square);
    saved.resume();
    const std::int64_t resumed = square;
    for (const std::int64_t step : steps) {
      square = step * step;
      saved.save(step);
      square = 0;  // The state must have been copied.
    }
    saved.wait();
    return resumed;
  }

  std::string listing() const {
    std::set<std::string> names;
    for (const auto& entry : fs::directory_iterator(folder)) names.insert(entry.path().filename());
    std::string text;
    for (const std::string& name : names) text += name + ' ';
    return text;
  }

  test::Scratch scratch;
  fs::path folder = scratch / "new/states/";
};

/// Everything that format 1 can hold. The fixture is its state after one step, on two ranks.
struct Sampled {
  explicit Sampled(const fs::path& folder, std::int64_t width = 2)
      : model(width, 1), saved(folder) {
    saved.add("model", model);
    saved.add("optimizer", optimizer);
    saved.add("reducer", wrapper);
    saved.add("noise", noise);
    saved.add("best", best);
    saved.add("note", note);
    saved.add("counts", counts);
    saved.add("average", average);
    saved.require_same("data", "tiny");
  }

  nn::Linear model;
  DistributedDataParallel wrapper{model};
  optim::Sgd optimizer{model.parameters(), {.lr = 0.5, .momentum = 0.5}};
  Generator noise{0};
  double best = 0;
  std::string note;
  std::vector<int> counts;
  Tensor average = zeros({2});
  SavedState saved;
};

TEST_F(Saving, OpensFormatOne) {
  fs::copy(test::fixture_path("state_format_1") / "", scratch.path(), fs::copy_options::recursive);
  Sampled run(scratch.path());
  EXPECT_EQ(run.saved.resume(), 1);
  EXPECT_EQ(run.best, 0.25);
  EXPECT_EQ(run.note, "é");
  EXPECT_EQ(run.counts, (std::vector{1, 2, 3}));
  EXPECT_EQ(run.average.to_vector<int>(), (std::vector{4, 4}));
  EXPECT_EQ(rand({3}, run.noise).to_vector<float>(), rand({3}, Generator(7)).to_vector<float>());

  const auto weight = [&] { return run.model.state_dict().at("weight").to_vector<double>(); };
  EXPECT_EQ(weight(), (std::vector{0.5, 0.5}));
  run.model.forward(ones({1, 2})).sum().backward();
  run.optimizer.step();
  EXPECT_EQ(weight(), (std::vector{-0.25, -0.25}));  // With the momentum of the first step.
}

TEST_F(Saving, KeepsTheLastFewAndWhatIsNotItsOwn) {
  EXPECT_EQ(job({1, 2, 3}), -1);
  fs::copy(folder / "step-000000002", folder / "step-000000002-best");
  EXPECT_EQ(job({10}), 9);
  EXPECT_EQ(listing(), "lock step-000000002-best step-000000003 step-000000010 ");
  EXPECT_ERROR(job({9}), "step 9", "after step 10");
}

TEST_F(Saving, PassesOverADamagedStateAndNeverTouchesIt) {
  job({1, 2});
  scratch.write(folder / "step-000000002/values.safetensors", "cut off");
  testing::internal::CaptureStderr();
  EXPECT_EQ(job({2}), 1);
  EXPECT_NE(testing::internal::GetCapturedStderr().find("step-000000002/values.safetensors"),
            std::string::npos);
  EXPECT_EQ(listing(), "lock step-000000001 step-000000002 step-000000002.1 ");
  EXPECT_EQ(job({3, 4, 5}), 4);
  EXPECT_EQ(listing(), "lock step-000000002 step-000000004 step-000000005 ");
  EXPECT_EQ(test::read_file(folder / "step-000000002/values.safetensors"), "cut off");
}

TEST_F(Saving, NoticesAChangeInAnyByte) {
  job({1, 2});
  testing::internal::CaptureStderr();
  for (const char* name : {"manifest.json", "values.safetensors"}) {
    const fs::path file = folder / "step-000000002" / name;
    const std::string whole = test::read_file(file);
    for (std::size_t at = 0; at < whole.size(); ++at) {
      std::string changed = whole;
      changed[at] ^= 1;
      scratch.write(file, changed);
      EXPECT_EQ(job(), 1) << name << " at " << at;
    }
    scratch.write(file, whole);
  }
  testing::internal::GetCapturedStderr();
  EXPECT_EQ(job(), 4);
}

TEST_F(Saving, PassesOverAManifestThatIsTooDeepOrTooLarge) {
  job({1, 2});
  const fs::path manifest = folder / "step-000000002/manifest.json";
  const auto warning = [&] {
    testing::internal::CaptureStderr();
    EXPECT_EQ(job(), 1);
    return testing::internal::GetCapturedStderr();
  };
  scratch.write(manifest, std::string(100'000, '[') + std::string(100'000, ']'));
  EXPECT_NE(warning().find("manifest.json: its JSON is nested deeper than 64"), std::string::npos);
  fs::resize_file(manifest, (16 << 20) + 1);
  EXPECT_NE(warning().find("the limit is 16777216"), std::string::npos);
}

TEST_F(Saving, DoesNotStartAgainOverStatesThatItCannotRead) {
  job({1, 2});
  scratch.write(folder / "step-000000002/manifest.json", R"({"format": 2})");
  EXPECT_ERROR(job(), "step-000000002", "has format 2", "up to format 1");
  fs::remove(folder / "step-000000002/manifest.json");
  fs::remove(folder / "step-000000001/values.safetensors");
  EXPECT_ERROR(job(), "no state in it is whole");
}

TEST_F(Saving, RefusesTheStateOfAnotherRunWithTheDifference) {
  {
    Sampled run(folder);
    run.saved.resume();
    run.saved.save(1);
  }
  EXPECT_ERROR(Sampled(folder, 3).saved.resume(), "'model'", "'weight'", "[1, 2]", "[1, 3]");
  SavedState other(folder);
  double worst = 0;
  other.add("worst", worst);
  other.require_same("data", "large");
  EXPECT_ERROR(other.resume(), "data was tiny and is now large", "only the state has 'model'",
               "only this run has 'worst'");
}

TEST_F(Saving, RefusesMisuse) {
  EXPECT_ERROR(SavedState(scratch.write("file", "") / "states"), "file/states", "cannot make");
  EXPECT_ERROR(SavedState(folder, {.keep = 0}), "at least 1");
  SavedState saved({});
  int number = 0;
  saved.add("number", number);
  EXPECT_ERROR(saved.add("number", number), "taken");
  EXPECT_ERROR(saved.add("../number", number), "../number");
  EXPECT_ERROR(saved.save(1), "resume()");
  EXPECT_EQ(saved.resume(), std::nullopt);
  EXPECT_ERROR(saved.add("late", number), "before resume()");
}

TEST_F(Saving, RefusesAStateInPlaceOfItsFolder) {
  job({1, 2, 3});
  fs::copy(folder / "step-000000002", folder / "best");
  fs::create_directory_symlink(folder / "step-000000003", scratch / "latest");
  const std::string before = listing();
  for (const fs::path& state : {folder / "step-000000003", folder / "step-000000003/",
                                folder / "best", folder / "step-000000001", scratch / "latest"}) {
    EXPECT_ERROR(SavedState{state}, "names one state", "new/states. ") << state;
    EXPECT_FALSE(fs::exists(state / "lock"));
  }
  EXPECT_EQ(listing(), before);

  // A job that has saved states inside a state goes on from those.
  fs::copy(folder / "step-000000002", folder / "best/step-000000002");
  folder /= "best";
  EXPECT_EQ(job(), 4);
}

TEST_F(Saving, WeightsHaveTheMetadataThatTransformersDemands) {
  {
    Sampled run(folder);
    run.saved.resume();
    run.saved.save(1);
  }
  EXPECT_EQ(load_safetensors_metadata(folder / "step-000000001/model.safetensors").at("format"),
            "pt");
}

/// Parameters of one shape, registered in a given order. "head" is tied to "embedding".
struct Reordering : testing::Test {
  using Names = std::vector<std::string>;

  /// One step of momentum 0.5, in which the gradients are 1, 10, 100 and 1000. Returns the weights.
  template <class Kind = optim::Sgd>
  std::vector<double> resume_and_step(const Names& registered, const Names& optimized) const {
    std::map<std::string, Tensor> weights;
    for (const char* name : {"embedding", "key", "query", "scale"}) {
      weights[name] = zeros({1}, {.requires_grad = true});
    }
    const Tensor all =
        cat({weights["embedding"], weights["key"], weights["query"], weights["scale"]});
    weights["head"] = weights["embedding"];
    nn::Module model;
    for (const std::string& name : registered) model.register_parameter(name, weights.at(name));
    Tensors parameters;
    for (const std::string& name : optimized) parameters.push_back(weights.at(name));
    Kind optimizer(parameters, {.lr = 1, .momentum = 0.5});

    SavedState saved(scratch.path());
    saved.add("optimizer", optimizer);
    saved.add("model", model);
    saved.add("scale", weights["scale"]);
    const std::int64_t step = saved.resume().value_or(0);
    (all * tensor({1.0, 10.0, 100.0, 1000.0}, {4})).sum().backward();
    optimizer.step();
    saved.save(step + 1);
    saved.wait();
    return cat({weights["head"], weights["key"], weights["query"], weights["scale"]})
        .to_vector<double>();
  }

  test::Scratch scratch;
  Names first{"embedding", "key", "query", "head"};
  Names second{"query", "head", "key", "embedding"};
};

TEST_F(Reordering, EachParameterKeepsItsOwnState) {
  resume_and_step(first, {"embedding", "key", "query", "scale"});
  EXPECT_EQ(resume_and_step(second, {"scale", "query", "head", "key"}),
            (std::vector<double>{-2.5, -25, -250, -2500}));
}

TEST_F(Reordering, TheStateOfOtherParametersIsRefused) {
  resume_and_step(first, {"key", "scale"});
  EXPECT_ERROR(resume_and_step(first, {"query", "scale"}), "'optimizer' does not fit",
               "is of 'model/key'", "has 'model/query'");
  EXPECT_ERROR(resume_and_step(first, {"key"}), "2 parameters");
}

/// Saves something of its own, of which nobody else knows how it depends on the order.
struct WithNorms : optim::Sgd {
  using Sgd::Sgd;
  StateDict state_dict() const override {
    StateDict state = Sgd::state_dict();
    state["norms"] = Array::zeros({2});
    return state;
  }
};

TEST_F(Reordering, StateThatCannotFollowIsRefused) {
  resume_and_step<WithNorms>(first, {"key", "query"});
  EXPECT_EQ(resume_and_step<WithNorms>(second, {"key", "query"}),
            (std::vector<double>{0, -25, -250, 0}));
  EXPECT_ERROR(resume_and_step<WithNorms>(second, {"query", "key"}), "another order", "'norms'");
}

TEST(OptimizerState, FitsOnlyTheSameKindAndShapes) {
  const nn::Linear model(2, 1);
  const auto state = optim::Sgd(model.parameters()).state_dict();
  EXPECT_ERROR(optim::Adam(model.parameters()).load_state_dict(state), "Sgd", "Adam");
  EXPECT_ERROR(optim::Sgd({model.parameters()[0]}).load_state_dict(state), "2 parameters");
  EXPECT_ERROR(optim::Sgd(nn::Linear(3, 1).parameters()).load_state_dict(state), "[1, 2]",
               "[1, 3]");
  optim::Sgd faster(model.parameters(), {.lr = 2});
  faster.load_state_dict(state);
  EXPECT_EQ(faster.lr(), 2);
}

}  // namespace
}  // namespace lockstep::train
