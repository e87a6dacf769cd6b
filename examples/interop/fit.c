// Fits a parabola to a sine, with gradients worked out by hand: mpirun -np 2 fit_c
#include <math.h>
#include <mpi.h>
#include <stdio.h>

#include <lockstep/interop/c_api.h>

static void check(lockstep_status status) {
  if (status == LOCKSTEP_OK) return;
  fprintf(stderr, "%s\n", lockstep_last_error());
  MPI_Abort(MPI_COMM_WORLD, 1);
}

// The gradient of the mean squared error over this rank's points. Returns their number.
static int differentiate(const double w[3], int rank, int ranks, double gradient[3]) {
  const int points = 50 / ranks + (rank < 50 % ranks);
  gradient[0] = gradient[1] = gradient[2] = 0;
  for (int point = rank; point < 50; point += ranks) {
    const double x = point / 25.0 - 1;
    const double error = w[0] + w[1] * x + w[2] * x * x - sin(x + 1);
    for (int i = 0; i < 3; ++i) gradient[i] += 2 * error * pow(x, i) / points;
  }
  return points;
}

int main(int argc, char** argv) {
  int rank = 0;
  int ranks = 0;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);

  double w[3] = {0};
  double gradient[3];
  const lockstep_parameter parameter = {"w", {w, 3, LOCKSTEP_FLOAT64}};
  const lockstep_array view = {gradient, 3, LOCKSTEP_FLOAT64};
  lockstep_group* group;
  lockstep_reducer* reducer;
  check(lockstep_group_from_mpi_handle(MPI_Comm_c2f(MPI_COMM_WORLD), &group));
  check(lockstep_reducer_create(group, &parameter, 1, 0, &reducer));

  for (int step = 0; step < 60; ++step) {
    const int points = differentiate(w, rank, ranks, gradient);
    check(lockstep_reducer_begin(reducer, points));
    check(lockstep_reducer_add(reducer, "w", view));
    check(lockstep_reducer_finish(reducer));
    check(lockstep_reducer_mean(reducer, "w", view, NULL));
    for (int i = 0; i < 3; ++i) w[i] -= 0.5 * gradient[i];
  }
  lockstep_reducer_free(reducer);
  lockstep_group_free(group);

  if (rank == 0) printf("%.14f %.14f %.14f\n", w[0], w[1], w[2]);
  MPI_Finalize();
  return 0;
}
