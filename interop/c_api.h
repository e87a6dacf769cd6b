// The C interface to Group and GradientReducer, for programs that compute gradients themselves.
// It is C99. No exception crosses it, and null pointers and bad arguments are errors.
#pragma once

// NOLINTBEGIN(modernize-*, readability-identifier-naming): this is C.
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum lockstep_status {
  LOCKSTEP_OK = 0,
  LOCKSTEP_ERROR = 1,        ///< As a rule, a bad argument.
  LOCKSTEP_GROUP_ERROR = 2,  ///< Some rank died, froze, failed or disagreed.
} lockstep_status;

/// Why this thread's last failed call failed. The text lasts until another of its calls fails.
const char* lockstep_last_error(void);

/// Dtypes. 0 is none, so that a forgotten one is an error.
enum {
  LOCKSTEP_FLOAT32 = 1,
  LOCKSTEP_FLOAT64 = 2,
  LOCKSTEP_INT32 = 3,
  LOCKSTEP_INT64 = 4,
  LOCKSTEP_UINT8 = 5,
  LOCKSTEP_FLOAT16 = 6,
  LOCKSTEP_BFLOAT16 = 7,
};

/// Reductions.
enum { LOCKSTEP_SUM = 1, LOCKSTEP_MEAN = 2, LOCKSTEP_MIN = 3, LOCKSTEP_MAX = 4 };

/// Contiguous host memory of the caller's.
typedef struct lockstep_array {
  void* data;
  int64_t count;  ///< The number of elements.
  int dtype;
} lockstep_array;

// A function that makes a handle leaves it null when it fails. Freeing a null handle does nothing,
// and freeing never waits for another rank.

typedef struct lockstep_group lockstep_group;

/// All ranks. Starts MPI unless the program has. A world of one with no launcher.
lockstep_status lockstep_group_world(lockstep_group** group);
/// A collective: the ranks of a communicator, given as MPI_Comm_c2f(communicator). Starting and
/// ending MPI stay with the program.
lockstep_status lockstep_group_from_mpi_handle(int communicator, lockstep_group** group);
void lockstep_group_free(lockstep_group* group);

lockstep_status lockstep_group_rank(const lockstep_group* group, int* rank);
lockstep_status lockstep_group_size(const lockstep_group* group, int* size);
/// In place, to the same bits on every rank.
lockstep_status lockstep_group_all_reduce(const lockstep_group* group, lockstep_array array,
                                          int op);
lockstep_status lockstep_group_broadcast(const lockstep_group* group, lockstep_array array,
                                         int root);
lockstep_status lockstep_group_barrier(const lockstep_group* group);

typedef struct lockstep_reducer lockstep_reducer;

typedef struct lockstep_parameter {
  const char* name;       ///< Distinct. It is copied.
  lockstep_array values;  ///< They must stay where they are for as long as the reducer lives.
} lockstep_parameter;

/// A collective. Gives every rank the parameters of rank 0. A `bucket_bytes` of 0 leaves the size
/// of a bucket to the library. The group may be freed before the reducer.
lockstep_status lockstep_reducer_create(const lockstep_group* group,
                                        const lockstep_parameter* parameters, size_t count,
                                        size_t bucket_bytes, lockstep_reducer** reducer);
void lockstep_reducer_free(lockstep_reducer* reducer);

// A step is begin, any number of add, and finish. If begin or add fails on one rank, then finish
// fails on all, and the next step may begin.

/// This rank's gradients will be those of a mean over `samples`, and are ignored if that is 0.
lockstep_status lockstep_reducer_begin(lockstep_reducer* reducer, double samples);
/// Copies the gradient, or adds it to an earlier one of the step. Full buckets start to travel.
lockstep_status lockstep_reducer_add(lockstep_reducer* reducer, const char* name,
                                     lockstep_array gradient);
/// Fails the step, for a reason that finish then gives on every rank.
lockstep_status lockstep_reducer_fail(lockstep_reducer* reducer, const char* reason);
/// A collective: ends the step, and computes the means.
lockstep_status lockstep_reducer_finish(lockstep_reducer* reducer);
/// After finish: writes the gradient of the mean over all ranks' samples, or zeros if no rank had
/// one. `used` tells which, unless it is null.
lockstep_status lockstep_reducer_mean(const lockstep_reducer* reducer, const char* name,
                                      lockstep_array mean, int* used);

#ifdef __cplusplus
}
#endif
// NOLINTEND(modernize-*, readability-identifier-naming)
