target_sources(lockstep_command PRIVATE allreduce.cpp)
target_link_libraries(lockstep_command PRIVATE MPI::MPI_CXX)
