# These stand in for what a cluster has and this machine lacks. They are preloaded into ranks.
add_library(strict_mpi MODULE strict_mpi.cpp)
target_link_libraries(strict_mpi PRIVATE lockstep_mpi_headers)
add_library(parallel_file_system MODULE parallel_file_system.cpp)
target_link_libraries(parallel_file_system PRIVATE ${CMAKE_DL_LIBS})

add_executable(many_groups many_groups.cpp)
target_link_libraries(many_groups PRIVATE lockstep::lockstep)
target_compile_options(many_groups PRIVATE -O0)

foreach(name any_mpi fabric limits folders)
  lockstep_add_python_test(site.${name} test_${name}.py)
endforeach()
