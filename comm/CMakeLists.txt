lockstep_add_layer(comm
  USES array
  HEADERS group.h mpi.h section.h work.h
  SOURCES activity.cpp call.cpp combine.cpp courier.cpp failure.cpp formation.cpp
          gather_in_place.cpp group.cpp group_state.cpp handshake.cpp host_reduction.cpp
          job_queue.cpp link.cpp machines.cpp movement.cpp mpi_lifetime.cpp narrowing.cpp
          nccl_access.cpp nccl_clique.cpp nccl_reduction.cpp nccl_teams.cpp neighbourhood.cpp
          network.cpp network_reduction.cpp node_reduction.cpp piece.cpp plans.cpp reduction.cpp
          replica_sum.cpp segments.cpp shared_memory.cpp staging.cpp sum_tree.cpp thread_check.cpp
          topology.cpp transfers.cpp world.cpp
  LIBRARIES MPI::MPI_CXX Threads::Threads)

set_source_files_properties(combine.cpp narrowing.cpp
  PROPERTIES COMPILE_OPTIONS "${LOCKSTEP_VECTOR_OPTIONS}")

add_subdirectory(nccl)
add_subdirectory(rpc)
add_subdirectory(watchdog)
