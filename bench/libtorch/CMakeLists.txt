if(TARGET lockstep_libtorch)
  add_executable(libtorch_mlp ../peer/libtorch_mlp.cpp)
  target_link_libraries(libtorch_mlp PRIVATE lockstep_libtorch MPI::MPI_CXX)
endif()
