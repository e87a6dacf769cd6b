// The program of docs/tutorial.md: a training loop written out in full, on any number of ranks.
#include <iostream>

#include <lockstep/lockstep.h>

using namespace lockstep;

struct Net : nn::Module {
  Tensor forward(const Tensor& images) {
    return output.forward(relu(hidden.forward(images.flatten(1))));
  }

  nn::Linear& hidden = add<nn::Linear>("hidden", 28 * 28, 128);
  nn::Linear& output = add<nn::Linear>("output", 128, 10);
};

int main() {
  const std::filesystem::path folder = "/usr/share/datasets/fashion-mnist";
  manual_seed(0);
  Net net;
  DistributedDataParallel ddp(net);
  optim::AdamW optimizer(net.parameters(), {.lr = 1e-3});

  train::Loader loader(train::load_mnist(folder, train::Split::train), {.batch_size = 128});
  for (std::int64_t step = 0; step < loader.steps_per_epoch(); ++step) {
    const train::Batch batch = loader.load(step);
    const Tensor loss = cross_entropy(net.forward(batch.inputs), batch.targets);
    optimizer.zero_grad();
    ddp.backward(loss, static_cast<double>(batch.size));
    optimizer.step();
  }

  train::Loader test(train::load_mnist(folder, train::Split::test), {.batch_size = 1000});
  const auto classify = [&](const Tensor& images) { return net.forward(images); };
  const double accuracy = train::evaluate(net, classify, test).accuracy();
  if (Group::world().rank() == 0) {
    std::cout << "accuracy " << accuracy << '\n';
    save_safetensors("net.safetensors", net.state_dict());
  }
}
