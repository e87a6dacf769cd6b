lockstep_add_layer(comm
  USES array
  FOLDERS control core mpi nccl shm watchdog
  LIBRARIES lockstep_grpc MPI::MPI_CXX nlohmann_json::nlohmann_json OpenSSL::Crypto Threads::Threads)

set_source_files_properties(core/combine.cpp mpi/narrowing.cpp
  PROPERTIES COMPILE_OPTIONS "${LOCKSTEP_VECTOR_OPTIONS}")

add_subdirectory(nccl/plugin)
