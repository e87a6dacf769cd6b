target_sources(lockstep_command PRIVATE doctor.cpp machine.cpp mpi.cpp)
target_link_libraries(lockstep_command PRIVATE MPI::MPI_CXX)
