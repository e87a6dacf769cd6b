// Trains one of several further models on Fashion-MNIST, for timing:
//   model_bench resnet --steps 50 --report FILE
#include <iostream>
#include <map>
#include <string_view>

#include "models.h"

namespace {

using namespace lockstep;
using MakeModel = std::unique_ptr<bench::Model> (*)();

template <class M, int size>
std::unique_ptr<bench::Model> make() {
  return std::make_unique<M>(size);
}

const std::map<std::string_view, MakeModel> models{
    {"resnet", make<bench::ResNet, 24>},
    {"mlp-10x", make<bench::Mlp, 3936>},
    {"tensors-1000", make<bench::SmallTensors, 1000>},
    {"tensors-10000", make<bench::SmallTensors, 10'000>},
    {"tensors-100000", make<bench::SmallTensors, 100'000>},
    {"sleeper", make<bench::Sleeper, 8>}};

void train_model(bench::Model& model, const train::Options& options) {
  DistributedDataParallel ddp(
      model, Group::world(),
      {.bucket_bytes = model.bucket_bytes(), .wire = options.wire, .sharding = options.sharding});
  optim::Sharded<optim::AdamW> optimizer(ddp, model.parameters(),
                                         {.lr = options.lr, .weight_decay = 0.01});
  train::Run run(options, model, ddp, optimizer,
                 train::load_mnist(options.data, train::Split::train));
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
  if (argc < 2 || !models.contains(argv[1])) {
    std::cerr << "Usage: model_bench MODEL [FLAGS OF mlp...], with one of these models:\n";
    for (const auto& model : models) std::cerr << "  " << model.first << '\n';
    return 2;
  }
  const MakeModel make_model = models.at(argv[1]);
  const train::Options defaults{.data = "/usr/share/datasets/fashion-mnist", .steps = 30};
  const auto body = [&](const train::Options& options) { train_model(*make_model(), options); };
  argv[1] = argv[0];
  return train::run_program(argc - 1, argv + 1, {"Times a model.", defaults, body});
}
