target_sources(unit_tests PRIVATE dlpack_test.cpp)
target_include_directories(unit_tests SYSTEM PRIVATE ${LOCKSTEP_DLPACK_INCLUDE_DIR})

target_sources(distributed_tests PRIVATE c_api_test.cpp gradient_reducer_test.cpp)
lockstep_add_distributed_tests(interop Interop* RANKS 1 3)

function(lockstep_add_interop_job name ranks program)
  add_test(NAME interop.${name}
           COMMAND ${MPIEXEC_EXECUTABLE} -n ${ranks} $<TARGET_FILE:${program}> ${ARGN})
  set_tests_properties(interop.${name} PROPERTIES
    ENVIRONMENT "${LOCKSTEP_MPIRUN_ENVIRONMENT}" PROCESSORS ${ranks} TIMEOUT 300)
endfunction()

add_executable(guest guest.cpp mpi_spy.cpp)
lockstep_compile_by_folder(guest)
target_link_libraries(guest PRIVATE lockstep::lockstep MPI::MPI_CXX)
target_compile_options(guest PRIVATE -O0)
foreach(level single funneled serialized multiple)
  lockstep_add_interop_job(guest_${level} 4 guest ${level})
endforeach()

if(TARGET lockstep_fortran)
  enable_language(Fortran)
  add_executable(fortran_test fortran_test.f90)
  target_link_libraries(fortran_test PRIVATE lockstep_fortran)
  lockstep_add_interop_job(fortran 3 fortran_test)
endif()

if(LOCKSTEP_EXAMPLES)
  lockstep_add_python_test(interop.examples test_examples.py)
endif()

if(TARGET lockstep_libtorch)
  # Apart from main(), since LibTorch's headers can hold another fmt.
  add_library(libtorch_cases OBJECT
    torch/accumulation_test.cpp torch/failures_test.cpp torch/models_test.cpp)
  lockstep_compile_by_folder(libtorch_cases)
  target_link_libraries(libtorch_cases PRIVATE lockstep_libtorch test_framework)
  add_executable(libtorch_tests ../support/distributed_main.cpp)
  target_link_libraries(libtorch_tests PRIVATE libtorch_cases lockstep::lockstep test_framework)
  foreach(ranks 1 2 3)
    lockstep_add_interop_job(libtorch.np${ranks} ${ranks} libtorch_tests --gtest_brief=1)
  endforeach()
endif()
