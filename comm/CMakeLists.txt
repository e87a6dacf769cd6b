lockstep_add_layer(comm
  USES array
  HEADERS group.h mpi.h section.h work.h
  SOURCES activity.cpp gather_in_place.cpp machines.cpp
          call.cpp combine.cpp courier.cpp failure.cpp formation.cpp group.cpp group_state.cpp
          handshake.cpp host_reduction.cpp job_queue.cpp link.cpp movement.cpp mpi_lifetime.cpp
          nccl_access.cpp nccl_clique.cpp nccl_reduction.cpp nccl_teams.cpp neighbourhood.cpp
          network.cpp plans.cpp reduction.cpp replica_sum.cpp segments.cpp shared_memory.cpp
          staging.cpp topology.cpp transfers.cpp world.cpp
          narrowing.cpp network_reduction.cpp node_reduction.cpp piece.cpp sum_tree.cpp
  LIBRARIES MPI::MPI_CXX Threads::Threads)

# Loops with a branch vectorise only without traps. No value changes.
set_source_files_properties(combine.cpp narrowing.cpp
  PROPERTIES COMPILE_OPTIONS -fno-trapping-math)

add_subdirectory(nccl)
add_subdirectory(rpc)
add_subdirectory(watchdog)
