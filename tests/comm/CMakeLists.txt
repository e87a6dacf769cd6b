target_sources(distributed_tests PRIVATE
  async_test.cpp device_test.cpp fault_test.cpp movement_test.cpp network_test.cpp
  reduction_test.cpp thread_test.cpp transport_test.cpp)
target_sources(unit_tests PRIVATE link_tuning_test.cpp sum_tree_test.cpp)
target_link_libraries(distributed_tests PRIVATE MPI::MPI_CXX)

# Five ranks are the fewest that make uneven nodes with more than one rank each.
lockstep_add_distributed_tests(comm Comm/* RANKS 1 2 3 4 5)
lockstep_add_distributed_tests(comm_on_devices CommOnDevices/* RANKS 1 3)
lockstep_add_distributed_tests(comm_over_tcp Comm/*/Mpi RANKS 3 ENVIRONMENT OMPI_MCA_btl=self,tcp)

add_executable(comm_scenarios scenarios.cpp)
target_link_libraries(comm_scenarios PRIVATE test_support MPI::MPI_CXX)
foreach(case no_launcher cores_are_shared guest early_exit timeout one_message lone_failure
             small_dev_shm foreign_launchers forked_child started_program error_caught_by_all)
  add_test(NAME comm_job.${case} COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/jobs_test.sh
           ${MPIEXEC_EXECUTABLE} $<TARGET_FILE:comm_scenarios> ${case})
  set_tests_properties(comm_job.${case} PROPERTIES
    ENVIRONMENT "${LOCKSTEP_MPIRUN_ENVIRONMENT}" SKIP_RETURN_CODE 77 TIMEOUT 90)
endforeach()
