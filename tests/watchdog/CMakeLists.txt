add_executable(patient patient.cpp)
target_link_libraries(patient PRIVATE test_support MPI::MPI_CXX)

foreach(name faults patience status hosts)
  lockstep_add_python_test(watchdog.${name} test_${name}.py)
endforeach()
