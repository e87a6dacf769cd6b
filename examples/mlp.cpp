// Trains a three-layer perceptron on Fashion-MNIST: mpirun -np 2 mlp --epochs 5
#include <lockstep/lockstep.h>

namespace {

using namespace lockstep;

struct Mlp : nn::Module {
  explicit Mlp(double dropout_rate) : drop(add<nn::Dropout>("drop", dropout_rate)) {}

  Tensor forward(const Tensor& images) {
    const Tensor first = drop.forward(relu(fc1.forward(images.flatten(1))));
    const Tensor second = drop.forward(relu(fc2.forward(first)));
    return fc3.forward(second);
  }

  nn::Linear& fc1 = add<nn::Linear>("fc1", 28 * 28, 1024);
  nn::Linear& fc2 = add<nn::Linear>("fc2", 1024, 1024);
  nn::Linear& fc3 = add<nn::Linear>("fc3", 1024, 10);
  nn::Dropout& drop;
};

void train_mlp(const train::Options& options) {
  DataParallel<Mlp> parallel([&] { return std::make_unique<Mlp>(options.dropout); },
                             options.devices, Group::world(),
                             {.wire = options.wire, .sharding = options.sharding});
  optim::Sharded<optim::AdamW> optimizer(parallel.wrapper(), parallel.module().parameters(),
                                         {.lr = options.lr, .weight_decay = 0.01});

  train::Run run(options, parallel, optimizer,
                 train::load_mnist(options.data, train::Split::train));
  if (options.eval) {
    run.evaluate_on(train::load_mnist(options.data, train::Split::test),
                    [&](const Tensor& images) { return parallel.forward(images); });
  }

  while (run.next_step()) {
    optimizer.zero_grad();
    run.backward([&](const train::Batch& batch) {
      return cross_entropy(parallel.forward(batch.inputs), batch.targets);
    });
    optimizer.step();
  }
  run.finish();
}

}  // namespace

int main(int argc, char** argv) {
  const train::Options defaults{
      .data = "/usr/share/datasets/fashion-mnist", .epochs = 5, .batch_size = 128, .lr = 1e-3};
  return train::run_program(argc, argv,
                            {"Trains a perceptron on a folder of IDX files.", defaults, train_mlp});
}
