# Stands in for NCCL, so that the plugin's own sources run on the host, between real processes.
add_library(nccl_host SHARED collectives.cpp communicator.cpp exchange.cpp mailbox.cpp)
lockstep_compile_by_folder(nccl_host)
target_include_directories(nccl_host SYSTEM PUBLIC include)
target_compile_options(nccl_host PRIVATE -O1)
target_link_libraries(nccl_host PUBLIC cuda_host PRIVATE Threads::Threads)

lockstep_add_nccl_plugin(lockstep_nccl_on_host ${PROJECT_BINARY_DIR}/tests/host-plugins)
target_link_libraries(lockstep_nccl_on_host PRIVATE nccl_host)
add_dependencies(lockstep_nccl_on_host lockstep_cuda_on_host)
add_dependencies(distributed_tests lockstep_nccl_on_host)

# Two ranks have a GPU each, so NCCL carries what it can. Of three, two share one.
lockstep_add_distributed_tests(comm_on_host_cuda CommOnDevices/* RANKS 1 2
                               ENVIRONMENT ${LOCKSTEP_HOST_CUDA_ENVIRONMENT})
lockstep_add_distributed_tests(comm_on_host_cuda CommOnDevices/*/Shared RANKS 3
                               ENVIRONMENT ${LOCKSTEP_HOST_CUDA_ENVIRONMENT})

# What only the stand-in can show.
add_executable(nccl_tests
  ../../support/distributed_main.cpp backend_test.cpp replica_sum_test.cpp self_test.cpp)
lockstep_compile_by_folder(nccl_tests)
target_link_libraries(nccl_tests PRIVATE test_support nccl_host)
add_dependencies(nccl_tests lockstep_nccl_on_host)

function(lockstep_add_nccl_tests name ranks filter)
  add_test(NAME ${name} COMMAND ${MPIEXEC_EXECUTABLE} -n ${ranks} $<TARGET_FILE:nccl_tests>
           --gtest_brief=1 --gtest_filter=${filter})
  set(environment ${LOCKSTEP_MPIRUN_ENVIRONMENT} ${LOCKSTEP_HOST_CUDA_ENVIRONMENT} ${ARGN})
  set_tests_properties(${name} PROPERTIES
    ENVIRONMENT "${environment}" PROCESSORS ${ranks} TIMEOUT 180)
endfunction()

lockstep_add_nccl_tests(nccl 2 TwoGpus/*:NcclStandIn.*)
lockstep_add_nccl_tests(nccl_turned_off 2 *TheWorldObeysItsVariable* LOCKSTEP_NCCL=0)
lockstep_add_nccl_tests(nccl_in_one_process 2 NcclReplicaSum.* CUDA_HOST_DEVICES=4)
lockstep_add_nccl_tests(nccl_on_three_gpus 3 NcclOnThreeGpus.* CUDA_HOST_DEVICES=3)

# A folder of plugins that lacks NCCL's.
set(cuda_alone ${CMAKE_CURRENT_BINARY_DIR}/cuda-alone)
file(MAKE_DIRECTORY ${cuda_alone})
file(CREATE_LINK ../../../host-plugins/liblockstep_cuda.so ${cuda_alone}/liblockstep_cuda.so
     SYMBOLIC)
lockstep_add_distributed_tests(comm_without_nccl CommOnDevices/*/Mpi RANKS 2
  ENVIRONMENT LOCKSTEP_TEST_DEVICES=cuda LOCKSTEP_PLUGIN_PATH=${cuda_alone})

lockstep_add_distributed_tests(reducer_on_host_cuda Reducer* RANKS 2
                               ENVIRONMENT ${LOCKSTEP_HOST_CUDA_ENVIRONMENT} LOCKSTEP_TEST_SEEDS=4)
