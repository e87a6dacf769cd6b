// The mlp workload in LibTorch, trained in one of two ways: as its users do without this project,
// with one MPI_Allreduce for each parameter after backward, or with the adapter. Inputs are random.
// Usage: libtorch_mlp by-hand|lockstep STEPS
#include <mpi.h>
#include <torch/nn/functional/loss.h>
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/adamw.h>
#include <torch/utils.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <string_view>
#include <vector>

#include <lockstep/interop/torch.h>

namespace {

namespace nn = torch::nn;
using nn::functional::cross_entropy;

double median_ms(std::vector<double> seconds) {
  std::ranges::sort(seconds);
  return 1000 * seconds[seconds.size() / 2];
}

/// Prints the median times of a step and of its `backward(loss)`, and the last loss.
void train(nn::Sequential& model, int steps, const auto& backward) {
  int rank = 0;
  int ranks = 1;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  torch::optim::AdamW optimizer(model->parameters(), torch::optim::AdamWOptions(1e-3));
  torch::manual_seed(1 + rank);

  std::vector<double> step_seconds;
  std::vector<double> backward_seconds;
  torch::Tensor loss;
  for (int step = 0; step < steps; ++step) {
    const auto inputs = torch::rand({128 / ranks, 784});
    const auto targets = torch::randint(10, {128 / ranks});
    const double began = MPI_Wtime();
    optimizer.zero_grad();
    loss = cross_entropy(model->forward(inputs), targets);
    const double backward_began = MPI_Wtime();
    backward(loss);
    backward_seconds.push_back(MPI_Wtime() - backward_began);
    optimizer.step();
    step_seconds.push_back(MPI_Wtime() - began);
  }
  if (rank > 0) return;
  std::printf("{\"step_ms\": %.3f, \"backward_ms\": %.3f, \"loss\": %.7f}\n",
              median_ms(step_seconds), median_ms(backward_seconds), loss.item<double>());
}

void train_by_hand(nn::Sequential& model, int steps) {
  int ranks = 1;
  MPI_Init(nullptr, nullptr);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  train(model, steps, [&](const torch::Tensor& loss) {
    (loss / ranks).backward();
    for (const auto& parameter : model->parameters()) {
      MPI_Allreduce(MPI_IN_PLACE, parameter.grad().data_ptr(), static_cast<int>(parameter.numel()),
                    MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    }
  });
  MPI_Finalize();
}

void train_with_lockstep(nn::Sequential& model, int steps) {
  const lockstep::Group world = lockstep::Group::world();
  lockstep::libtorch::DistributedDataParallel ddp(*model, world);
  train(model, steps, [](const torch::Tensor& loss) { loss.backward(); });
}

}  // namespace

int main(int argc, char** argv) {
  const std::string_view way = argc == 3 ? argv[1] : "";
  const int steps = argc == 3 ? std::atoi(argv[2]) : 0;
  if ((way != "by-hand" && way != "lockstep") || steps < 1) {
    std::fputs("usage: libtorch_mlp by-hand|lockstep STEPS\n", stderr);
    return EXIT_FAILURE;
  }
  torch::set_num_threads(1);
  torch::manual_seed(0);
  nn::Sequential model(nn::Linear(784, 1024), nn::ReLU(), nn::Linear(1024, 1024), nn::ReLU(),
                       nn::Linear(1024, 10));
  (way == "by-hand" ? train_by_hand : train_with_lockstep)(model, steps);
}
