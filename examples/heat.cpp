// Lockstep inside an MPI program: mpirun -np 2 heat
// A solver of the heat equation on a ring owns MPI and its fields. While it runs, its ranks train
// one surrogate model that predicts several of its time steps at once.
#include <mpi.h>

#include <algorithm>
#include <cstdio>
#include <random>
#include <vector>

#include <lockstep/comm/mpi.h>
#include <lockstep/lockstep.h>

namespace {

constexpr int cells = 256;  // On each rank. A field also has a halo cell at either end.
constexpr int leap = 4;     // Steps of the solver for one of the surrogate.
using Field = std::vector<float>;

class Solver {
 public:
  explicit Solver(MPI_Comm ring) : ring_(ring) {
    MPI_Cart_shift(ring, 0, 1, &left_, &right_);
    sparks_.seed(left_);
  }

  void stoke(Field& u) {
    for (int i = 1; i <= cells; ++i) u[i] += std::normal_distribution<float>()(sparks_);
  }

  void step(Field& u) const {
    MPI_Sendrecv(&u[1], 1, MPI_FLOAT, left_, 0, &u[cells + 1], 1, MPI_FLOAT, right_, 0, ring_,
                 MPI_STATUS_IGNORE);
    MPI_Sendrecv(&u[cells], 1, MPI_FLOAT, right_, 1, u.data(), 1, MPI_FLOAT, left_, 1, ring_,
                 MPI_STATUS_IGNORE);
    constexpr float diffusion = 0.2F;
    constexpr float cooling = 0.05F;
    const Field old = u;
    for (int i = 1; i <= cells; ++i) {
      u[i] += diffusion * (old[i - 1] - 2 * old[i] + old[i + 1]) - cooling * old[i];
    }
  }

 private:
  MPI_Comm ring_;
  int left_ = 0;
  int right_ = 0;
  std::mt19937 sparks_;
};

void simulate_and_train(MPI_Comm ring) {
  using namespace lockstep;
  Solver solver(ring);
  Field before(cells + 2);
  Field after(cells + 2);

  const Group group = from_mpi(ring);
  // Views of the solver's own memory, without the halos.
  const Tensor input(Array::wrap(&before[1], {1, 1, cells}, Dtype::float32));
  const Tensor target(Array::wrap(&after[1 + leap], {1, 1, cells - 2 * leap}, Dtype::float32));
  nn::Conv1d surrogate(1, 1, 2 * leap + 1);
  const DistributedDataParallel ddp(surrogate, group);
  optim::Sgd optimizer(surrogate.parameters(), {.lr = 0.05});

  for (int round = 0; round <= 100; ++round) {
    solver.stoke(after);
    std::ranges::copy(after, before.begin());
    for (int step = 0; step < leap; ++step) solver.step(after);

    const Tensor error = mse_loss(surrogate.forward(input), target);
    optimizer.zero_grad();
    error.backward();
    optimizer.step();
    if (group.rank() == 0 && round % 20 == 0) {
      std::printf("round %3d: error %.1e\n", round, error.item<double>());
    }
  }
}

}  // namespace

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  int ranks = 0;
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  const int periodic = 1;
  MPI_Comm ring = MPI_COMM_NULL;
  MPI_Cart_create(MPI_COMM_WORLD, 1, &ranks, &periodic, 0, &ring);
  simulate_and_train(ring);
  MPI_Comm_free(&ring);
  MPI_Finalize();
}
