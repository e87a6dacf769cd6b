// An MPI program of four ranks that has the library as its guest, at the thread level that its
// argument names. Each half of it trains a model of its own.

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <map>
#include <string>

#include <lockstep/comm/mpi.h>
#include <lockstep/lockstep.h>

#include "mpi_spy.h"

namespace lockstep::test {
namespace {

void require(bool holds, const char* promise) {
  if (holds) return;
  std::fprintf(stderr, "it is not so that %s\n", promise);
  std::_Exit(EXIT_FAILURE);
}

bool refuses(const std::function<void()>& action, const char* words) {
  try {
    action();
  } catch (const Error& error) {
    return std::string(error.what()).find(words) != std::string::npos;
  }
  return false;
}

void on_mpi_error(MPI_Comm* /*communicator*/, int* /*code*/, ...) {
  require(false, "MPI sees no error");
}

/// What a host program may have on a communicator while the guest uses it.
class Belongings {
 public:
  explicit Belongings(MPI_Comm communicator) : communicator_(communicator) {
    MPI_Comm_create_errhandler(on_mpi_error, &handler_);
    MPI_Comm_set_errhandler(communicator, handler_);
    const auto copy = [](MPI_Comm, int, void*, void*, void*, int*) {
      require(false, "the program's attributes are left alone");
      return MPI_SUCCESS;
    };
    MPI_Comm_create_keyval(copy, MPI_COMM_NULL_DELETE_FN, &key_, nullptr);
    MPI_Comm_set_attr(communicator, key_, nullptr);
    // This would swallow any message of the library's that strayed onto the communicator.
    MPI_Irecv(&mail_, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, communicator, &receipt_);
  }

  void require_undisturbed() {
    int rank = 0;
    int size = 0;
    MPI_Comm_rank(communicator_, &rank);
    MPI_Comm_size(communicator_, &size);
    MPI_Send(&rank, 1, MPI_INT, (rank + 1) % size, 0, communicator_);
    MPI_Wait(&receipt_, MPI_STATUS_IGNORE);
    require((mail_ + 1) % size == rank, "a wildcard receive gets the program's own message");
    MPI_Errhandler present = MPI_ERRHANDLER_NULL;
    MPI_Comm_get_errhandler(communicator_, &present);
    require(present == handler_, "the error handler stays");
  }

 private:
  MPI_Comm communicator_;
  MPI_Errhandler handler_ = MPI_ERRHANDLER_NULL;
  int key_ = MPI_KEYVAL_INVALID;
  int mail_ = -1;
  MPI_Request receipt_ = MPI_REQUEST_NULL;
};

/// Learns y = slope * x, from rows of one batch.
struct Learner {
  explicit Learner(double target_slope) : slope(target_slope) {
    for (const Tensor& parameter : model.parameters()) Array(parameter).fill_(0.25);
  }

  void train(int steps, int first_row, int end_row) {
    const Tensor x = tensor({1, -2, 0.5, 3}, {4, 1}).slice(0, first_row, end_row);
    for (int step = 0; step < steps; ++step) {
      optimizer.zero_grad();
      mse_loss(model.forward(x), slope * x).backward();
      optimizer.step();
    }
  }

  double slope;
  nn::Linear model{1, 1};
  optim::Sgd optimizer{model.parameters(), {.lr = 0.01}};
};

void require_same(const Learner& ours, const Learner& alone) {
  const Tensor gap = abs(ours.model.weight - alone.model.weight).sum() +
                     abs(ours.model.bias - alone.model.bias).sum();
  require(gap.item<double>() < 1e-5, "a half learns what one process does");
}

/// Both ranks fail at the same place, before a collective of the model, so neither is left waiting.
void survive_a_shared_failure(const Group& group) {
  nn::Linear model(1, 1);
  const DistributedDataParallel ddp(model, group);
  const auto gathered = [&] { return all_gather(model.forward(ones({1, 1})), group); };
  const Tensor doomed = gathered();
  doomed.register_hook([](const Tensor& /*gradient*/) -> Tensor { throw Error("out of luck"); });
  require(refuses([&] { doomed.sum().backward(); }, "out of luck"), "backward fails");
  gathered().sum().backward();
  require(model.bias.grad().item<double>() == 2, "the group and the wrapper outlive the failure");
}

void refuse_an_intercommunicator(MPI_Comm half, int color) {
  MPI_Comm bridge = MPI_COMM_NULL;
  MPI_Intercomm_create(half, 0, MPI_COMM_WORLD, 1 - color, 0, &bridge);
  require(refuses([&] { from_mpi(bridge); }, "intercommunicator"), "a bridge is refused");
  MPI_Comm_free(&bridge);
}

void end_mpi() {
  require(mpi_calls().starts_and_ends == 0, "only the program starts and ends MPI");
  PMPI_Finalize();
}

void host_the_library(int level) {
  require(refuses([] { from_mpi(MPI_COMM_WORLD); }, "MPI_Init"), "MPI must have been started");
  int granted = 0;
  PMPI_Init_thread(nullptr, nullptr, level, &granted);
  require(granted == level, "MPI grants the level");
  // This handler runs after any of the library's, which so get their chance to end MPI.
  const bool ends_at_exit = level == MPI_THREAD_FUNNELED;
  if (ends_at_exit) std::atexit(end_mpi);

  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  const int color = rank % 2;
  if (color == 1) setenv("LOCKSTEP_SHARED_MEMORY", "0", 1);  // MPI then carries the gradients.
  MPI_Comm half = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, color, -rank, &half);
  Belongings on_half(half);

  const Group group = from_mpi(half);
  require(group.size() == 2 && group.rank() == 1 - rank / 2, "ranks are the communicator's");
  Learner ours(2 + color);
  Learner alone(2 + color);
  const DistributedDataParallel ddp(ours.model, group, {.bucket_bytes = 1});
  const auto train = [&](int steps) {
    ours.train(steps, 2 * group.rank(), 2 * group.rank() + 2);
    alone.train(steps, 0, 4);
    require_same(ours, alone);
  };
  train(3 + color);
  survive_a_shared_failure(group);
  on_half.require_undisturbed();
  MPI_Comm_free(&half);
  train(5 - 3 * color);

  MPI_Comm_split(MPI_COMM_WORLD, color, 0, &half);
  refuse_an_intercommunicator(half, color);
  require(mpi_calls().on_main_thread > 0, "the library's calls are seen");
  if (level < MPI_THREAD_MULTIPLE) {
    require(mpi_calls().on_other_threads == 0, "only the program's thread calls MPI");
  } else if (color == 1) {
    require(mpi_calls().on_other_threads > 0, "buckets travel beside backward");
  }
  if (ends_at_exit) return;

  end_mpi();  // The group, the wrapper and the model live on. MPI ends the job if they call it.
  require(refuses([&] { train(1); }, "MPI has ended"), "a later backward says so");
  require(refuses([&] { group.barrier(); }, "MPI has ended"), "so does a later collective");
  require_same(ours, alone);
}

}  // namespace
}  // namespace lockstep::test

int main(int argc, char** argv) {
  const std::map<std::string, int> levels{{"single", MPI_THREAD_SINGLE},
                                          {"funneled", MPI_THREAD_FUNNELED},
                                          {"serialized", MPI_THREAD_SERIALIZED},
                                          {"multiple", MPI_THREAD_MULTIPLE}};
  lockstep::test::host_the_library(levels.at(argc == 2 ? argv[1] : ""));
}
