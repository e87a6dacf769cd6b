// Preloaded into a rank, this counts the point-to-point messages that it sends, through MPI's
// profiling interface. It prints them as JSON when MPI ends, with the descriptors that are open.
#include <mpi.h>

#include <cstdio>
#include <filesystem>
#include <mutex>
#include <set>

namespace {

std::mutex mutex;
int messages = 0;
std::set<int> peers;
int thread_level = -1;

void count(int peer) {
  const std::scoped_lock lock(mutex);
  ++messages;
  peers.insert(peer);
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): each MPI has its own names.
int MPI_Init_thread(int* argc, char*** argv, int wanted, int* granted) {
  thread_level = wanted;
  return PMPI_Init_thread(argc, argv, wanted, granted);
}

int MPI_Isend(const void* bytes, int length, MPI_Datatype type, int peer, int tag, MPI_Comm ranks,
              MPI_Request* request) {
  count(peer);
  return PMPI_Isend(bytes, length, type, peer, tag, ranks, request);
}

int MPI_Issend(const void* bytes, int length, MPI_Datatype type, int peer, int tag, MPI_Comm ranks,
               MPI_Request* request) {
  count(peer);
  return PMPI_Issend(bytes, length, type, peer, tag, ranks, request);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

int MPI_Finalize() {
  const auto descriptors = std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
  std::printf(R"({"messages": %d, "peers": %zu, "descriptors": %td, "asked_for_multiple": %s})"
              "\n",
              messages, peers.size(), descriptors,
              thread_level == MPI_THREAD_MULTIPLE ? "true" : "false");
  std::fflush(stdout);
  return PMPI_Finalize();
}
