// A small run with every kind of state, which can fail on purpose. Each rank appends "WORLD STEP"
// to the file --journal as it begins a step.
#include <unistd.h>

#include <cmath>
#include <csignal>
#include <cstdlib>
#include <fstream>
#include <sstream>

#include <lockstep/lockstep.h>

namespace {

using namespace lockstep;

struct Settings {
  std::filesystem::path journal;
  std::string faults;
  std::string kind = "sharded";
};

int number_in(const char* variable) {
  const char* text = std::getenv(variable);
  return text != nullptr ? std::stoi(text) : 0;
}

/// World N takes the Nth of the faults, each as "RANK STEP PLACE HOW".
class Faults {
 public:
  explicit Faults(const std::string& list) {
    std::istringstream words(list);
    for (int world = 0; world <= number_in("LOCKSTEP_RESTART_COUNT"); ++world) {
      if (!(words >> rank_ >> step_ >> place_ >> how_)) rank_ = -1;
    }
  }

  bool is_due(const std::string& place) const {
    return rank_ == Group::world().rank() && step == step_ && place == place_;
  }

  void reach(const std::string& place) const {
    if (!is_due(place)) return;
    if (how_ == "throw") throw Error("it fails on purpose");
    kill(getpid(), how_ == "freeze" ? SIGSTOP : SIGKILL);
  }

  std::int64_t step = -1;

 private:
  int rank_ = -1;
  std::int64_t step_ = 0;
  std::string place_;
  std::string how_;
};

struct FailingAdam : optim::AdamW {
  using AdamW::AdamW;

  void update(const Update& u) override {
    AdamW::update(u);
    faults->reach("update");
  }

  const Faults* faults = nullptr;
};

void train_model(const Settings& settings, const train::Options& options) {
  nn::Sequential model;
  model.append<nn::Linear>(40, 400);
  model.append<nn::BatchNorm1d>(400);
  model.append<nn::Dropout>(0.25);
  model.append<nn::ReLU>();
  model.append<nn::Linear>(400, 400);
  model.append<nn::Linear>(400, 3);
  DistributedDataParallel ddp(model, Group::world(), {.sharding = options.sharding});
  Faults faults(settings.faults);
  const Tensors parameters = model.parameters();
  std::unique_ptr<optim::Optimizer> optimizer;
  if (settings.kind == "plain") {
    optimizer = std::make_unique<optim::AdamW>(parameters);
  } else if (settings.faults.find("update") == std::string::npos) {
    const auto over =
        settings.kind == "all-ranks" ? optim::ShardOver::all_ranks : optim::ShardOver::machine;
    optimizer = std::make_unique<optim::Sharded<optim::AdamW>>(ddp, parameters,
                                                               optim::AdamWOptions{}, over);
  } else {
    auto failing = std::make_unique<optim::Sharded<FailingAdam>>(ddp, parameters);
    failing->faults = &faults;
    optimizer = std::move(failing);
  }

  const Generator fixed(5, 0);
  train::Run run(options, model, ddp, *optimizer,
                 train::make_dataset(randn({999, 40}, fixed), randint(0, 3, {999}, fixed)));
  // It changes early in a step, and is part of the loss.
  double own = settings.kind == "own-values" ? Group::world().rank() : 0;
  run.saved_state().add("own", own);
  std::ofstream journal(settings.journal, std::ios::app);
  const int period = settings.kind == "accumulating" ? 3 : 1;
  while (run.next_step()) {
    faults.step = run.step();
    journal << number_in("LOCKSTEP_RESTART_COUNT") << ' ' << run.step() << '\n' << std::flush;
    own += 0.001;
    if (run.step() % period == 0) optimizer->zero_grad();
    run.backward([&](const train::Batch& batch) {
      const Tensor logits = model.forward(batch.inputs + own);
      faults.reach("forward");
      logits.register_hook([&](const Tensor& gradient) {
        faults.reach("backward");
        return gradient;
      });
      return cross_entropy(logits, batch.targets);
    });
    faults.reach("before-step");
    if ((run.step() + 1) % period == 0) optimizer->step();
    faults.reach("after-step");
    if (faults.is_due("drift") || faults.is_due("nan"))
      parameters[0].detach().add_(faults.is_due("nan") ? NAN : 1);
  }
  run.finish();
}

}  // namespace

int main(int argc, char** argv) {
  Settings settings;
  return train::run_program(
      argc, argv,
      {.description = "Trains a small model, and fails on request.",
       .defaults = {.batch_size = 24, .schedule = train::ScheduleKind::constant, .threads = 1},
       .body = [&](const auto& options) { train_model(settings, options); },
       .flags = {
           {"--journal", &settings.journal, "Where to note the steps"},
           {"--faults", &settings.faults, "RANK STEP PLACE HOW, for each world"},
           {"--kind", &settings.kind, "sharded, all-ranks, plain, own-values or accumulating"}}});
}
