# Stands in for the CUDA runtime, cuBLAS and CUB, so that the backend's own sources run on the host.
find_package(Boost 1.74 CONFIG REQUIRED COMPONENTS context)

add_library(cuda_host SHARED
  copies.cpp cublas.cpp devices.cpp errors.cpp gemm.cpp grid.cpp heap.cpp launch.cpp queue.cpp
  streams.cpp)
# To their users these are system headers, as the real ones are.
target_include_directories(cuda_host SYSTEM INTERFACE include)
target_include_directories(cuda_host PRIVATE include)
target_compile_options(cuda_host PRIVATE -O3 -fno-semantic-interposition)
target_link_libraries(cuda_host PRIVATE Boost::context fmt::fmt Threads::Threads)

add_executable(cuda_host_tests self_test.cpp)
target_compile_options(cuda_host_tests PRIVATE -O0)
target_link_libraries(cuda_host_tests PRIVATE cuda_host GTest::gtest_main)
add_test(NAME cuda_host COMMAND cuda_host_tests --gtest_brief=1)
set_tests_properties(cuda_host PROPERTIES TIMEOUT 60)
