# The backend's own sources, compiled as plain C++ against the stand-ins in host/.
set(plugins ${PROJECT_BINARY_DIR}/tests/host-plugins)
lockstep_add_cuda_plugin(lockstep_cuda_on_host ${plugins})
target_sources(lockstep_cuda_on_host PRIVATE ${LOCKSTEP_CUDA_KERNELS})
set_source_files_properties(${LOCKSTEP_CUDA_KERNELS} PROPERTIES LANGUAGE CXX)
target_compile_options(lockstep_cuda_on_host PRIVATE -O1 -fwrapv -fno-strict-aliasing)
target_link_libraries(lockstep_cuda_on_host PRIVATE cuda_host)

# With these variables, test::device() gives the stand-in's GPUs.
set(LOCKSTEP_HOST_CUDA_ENVIRONMENT LOCKSTEP_PLUGIN_PATH=${plugins} LOCKSTEP_TEST_DEVICES=cuda
    CACHE INTERNAL "")

target_sources(unit_tests PRIVATE 
  fused_kernels_test.cpp kernels_test.cpp ops_test.cpp self_check_test.cpp transfers_test.cpp)
add_dependencies(unit_tests lockstep_cuda_on_host)
lockstep_add_unit_tests(cuda_on_host Device*)

# What only the stand-in can show, and what needs a process that has loaded no plugin.
add_executable(cuda_plugin_tests plugin_test.cpp)
target_link_libraries(cuda_plugin_tests PRIVATE test_support cuda_host GTest::gtest_main)
target_include_directories(cuda_plugin_tests PRIVATE
                           ${PROJECT_SOURCE_DIR}/bench/gpu ${PROJECT_SOURCE_DIR}/examples)
add_dependencies(cuda_plugin_tests lockstep_cuda_on_host)
add_test(NAME cuda_plugin COMMAND cuda_plugin_tests --gtest_brief=1 --gtest_filter=-RealPlugin.*)
set_tests_properties(cuda_on_host cuda_plugin PROPERTIES
  ENVIRONMENT "${LOCKSTEP_HOST_CUDA_ENVIRONMENT}" TIMEOUT 600)

# This benchmark needs the stand-in, and so is built with the tests.
add_executable(step_cost ${PROJECT_SOURCE_DIR}/bench/gpu/step_cost.cpp)
set_target_properties(step_cost PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bench)
target_compile_definitions(step_cost PRIVATE HOST_PLUGINS="${plugins}")
target_include_directories(step_cost PRIVATE ${PROJECT_SOURCE_DIR}/examples)
target_link_libraries(step_cost PRIVATE lockstep::lockstep cuda_host fmt::fmt)
add_dependencies(step_cost lockstep_cuda_on_host)

if(LOCKSTEP_CUDA)
  add_test(NAME cuda_vector_loads COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/vector_loads_test.sh
           $<TARGET_FILE:lockstep_cuda>)
  add_test(NAME cuda_without_gpu COMMAND cuda_plugin_tests --gtest_filter=RealPlugin.*)
  set_tests_properties(cuda_without_gpu PROPERTIES ENVIRONMENT CUDA_VISIBLE_DEVICES=-1 TIMEOUT 60)
endif()

if(TARGET lockstep_nccl AND LOCKSTEP_EXAMPLES)
  add_test(NAME gpu_check COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/gpu_check_test.sh
           ${PROJECT_SOURCE_DIR}/bench/gpu/pack ${PROJECT_BINARY_DIR})
  set_tests_properties(gpu_check PROPERTIES TIMEOUT 180)
endif()
