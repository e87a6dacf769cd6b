// An MPI that has few tags, grants no more than MPI_THREAD_SERIALIZED, and aborts a program that
// goes beyond either. When it ends, it says whether a second thread has sent anything.
#include <mpi.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <thread>

namespace {

int highest_tag = 15;
std::atomic<int> calls_in_progress = 0;
std::thread::id first_thread;
std::atomic<bool> has_second_thread_sent = false;

template <class Call>
int checked(int tag, const Call& call) {
  if (tag > highest_tag || ++calls_in_progress > 1) {
    std::fputs(
        tag > highest_tag ? "strict MPI: the tag is too high\n" : "strict MPI: two threads\n",
        stderr);
    std::abort();
  }
  const int code = call();
  --calls_in_progress;
  return code;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): each MPI has its own names.
int MPI_Init_thread(int* argc, char*** argv, int wanted, int* granted) {
  first_thread = std::this_thread::get_id();
  return PMPI_Init_thread(argc, argv, std::min<int>(wanted, MPI_THREAD_SERIALIZED), granted);
}

int MPI_Comm_get_attr(MPI_Comm ranks, int key, void* value, int* is_set) {
  const int code = PMPI_Comm_get_attr(ranks, key, value, is_set);
  if (key == MPI_TAG_UB) *static_cast<int**>(value) = &highest_tag;
  return code;
}

int MPI_Isend(const void* bytes, int length, MPI_Datatype type, int peer, int tag, MPI_Comm ranks,
              MPI_Request* request) {
  if (std::this_thread::get_id() != first_thread) has_second_thread_sent = true;
  return checked(tag, [&] { return PMPI_Isend(bytes, length, type, peer, tag, ranks, request); });
}

int MPI_Irecv(void* bytes, int length, MPI_Datatype type, int peer, int tag, MPI_Comm ranks,
              MPI_Request* request) {
  return checked(tag, [&] { return PMPI_Irecv(bytes, length, type, peer, tag, ranks, request); });
}

int MPI_Testall(int count, MPI_Request* requests, int* are_done, MPI_Status* statuses) {
  return checked(0, [&] { return PMPI_Testall(count, requests, are_done, statuses); });
}

int MPI_Iprobe(int peer, int tag, MPI_Comm ranks, int* has_arrived, MPI_Status* status) {
  return checked(tag, [&] { return PMPI_Iprobe(peer, tag, ranks, has_arrived, status); });
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

int MPI_Finalize() {
  std::puts(has_second_thread_sent ? "strict MPI: finalized after overlap"
                                   : "strict MPI: finalized");
  std::fflush(stdout);
  return PMPI_Finalize();
}
