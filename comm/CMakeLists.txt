# What the watchdog shares with the launcher, which links these objects too.
lockstep_add_part(control
  USES base
  FOLDERS control
  LIBRARIES lockstep_grpc nlohmann_json::nlohmann_json OpenSSL::Crypto Threads::Threads)
lockstep_expose(comm comm_include)
target_include_directories(lockstep_control PUBLIC ${comm_include})

lockstep_add_layer(comm
  USES array control
  FOLDERS core mpi nccl shm watchdog
  LIBRARIES MPI::MPI_CXX Threads::Threads)

set_source_files_properties(core/combine.cpp mpi/compression.cpp
  PROPERTIES COMPILE_OPTIONS "${LOCKSTEP_VECTOR_OPTIONS}")

add_subdirectory(nccl/plugin)
