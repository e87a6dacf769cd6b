// Trains a convolutional network on Fashion-MNIST: mpirun -np 2 cnn --epochs 5
#include <lockstep/lockstep.h>

namespace {

using namespace lockstep;

struct Cnn : nn::Module {
  explicit Cnn(double dropout_rate) : drop(add<nn::Dropout>("drop", dropout_rate)) {}

  Tensor forward(Tensor x) {
    x = max_pool2d(relu(bn1.forward(conv1.forward(x))), 2);
    x = max_pool2d(relu(bn2.forward(conv2.forward(x))), 2);
    return fc2.forward(drop.forward(relu(fc1.forward(x.flatten(1)))));
  }

  nn::Conv2d& add_conv(const char* name, int in, int out) {
    return add<nn::Conv2d>(name, in, out, 3, Conv2dOptions{.padding = 1}, nn::Bias::without);
  }

  nn::Conv2d& conv1 = add_conv("conv1", 1, 32);
  nn::BatchNorm2d& bn1 = add<nn::BatchNorm2d>("bn1", 32);
  nn::Conv2d& conv2 = add_conv("conv2", 32, 64);
  nn::BatchNorm2d& bn2 = add<nn::BatchNorm2d>("bn2", 64);
  nn::Linear& fc1 = add<nn::Linear>("fc1", 64 * 7 * 7, 128);
  nn::Linear& fc2 = add<nn::Linear>("fc2", 128, 10);
  nn::Dropout& drop;
};

void train_cnn(const train::Options& options) {
  DataParallel<Cnn> parallel([&] { return std::make_unique<Cnn>(options.dropout); },
                             options.devices, Group::world(),
                             {.wire = options.wire, .sharding = options.sharding});
  optim::Sgd optimizer(parallel.module().parameters(), {.lr = options.lr, .momentum = 0.9});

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
      .data = "/usr/share/datasets/fashion-mnist", .epochs = 5, .batch_size = 128, .lr = 0.02};
  return train::run_program(
      argc, argv,
      {"Trains a convolutional network on a folder of IDX files.", defaults, train_cnn});
}
