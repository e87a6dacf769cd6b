// A run whose steps cost next to nothing, so that nearly all of its time goes into saving.
#include <lockstep/lockstep.h>

namespace {

using namespace lockstep;

struct Remainders : train::Dataset {
  std::int64_t size() const override { return 50; }

  train::Batch batch(std::span<const std::int64_t> indices) const override {
    std::vector<double> inputs;
    std::vector<std::int64_t> classes;
    for (const std::int64_t index : indices) {
      for (const int divisor : {3, 7}) inputs.push_back(static_cast<double>(index % divisor));
      classes.push_back(index % 3);
    }
    const std::int64_t count = std::ssize(indices);
    return {tensor(inputs, {count, 2}), Tensor(Array::from_vector(classes, {count})), count};
  }
};

struct Tiny : nn::Module {
  Tensor forward(const Tensor& x) { return out.forward(drop.forward(relu(in.forward(x)))); }

  nn::Linear& in = add<nn::Linear>("in", 2, 64);
  nn::Dropout& drop = add<nn::Dropout>("drop", 0.25);
  nn::Linear& out = add<nn::Linear>("out", 64, 3);
};

void train_tiny(const train::Options& options) {
  Tiny model;
  DistributedDataParallel ddp(model);
  optim::AdamW optimizer(model.parameters());
  train::Run run(options, model, ddp, optimizer, std::make_shared<Remainders>());
  while (run.next_step()) {
    optimizer.zero_grad();
    run.backward([&](const train::Batch& batch) {
      return cross_entropy(model.forward(batch.inputs), batch.targets);
    });
    optimizer.step();
  }
  run.finish();
}

}  // namespace

int main(int argc, char** argv) {
  const train::Options defaults{
      .batch_size = 8, .schedule = train::ScheduleKind::constant, .threads = 1};
  return train::run_program(argc, argv, {"Trains a tiny model.", defaults, train_tiny});
}
