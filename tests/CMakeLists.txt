find_package(GTest REQUIRED)

# Two binaries hold every GoogleTest, to keep the build short. Each folder adds its sources.
add_library(test_support INTERFACE)
target_include_directories(test_support INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(test_support INTERFACE lockstep::lockstep fmt::fmt GTest::gtest)
# Tests spend their time in the library, so optimising them would only slow the build.
target_compile_options(test_support INTERFACE -O0)

# Makes a file or folder of the sources what test::fixture_path(NAME) finds.
function(lockstep_add_fixture name source)
  file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/tests/fixtures)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/${source} ${PROJECT_BINARY_DIR}/tests/fixtures/${name}
       SYMBOLIC)
endfunction()

add_executable(unit_tests)
lockstep_compile_by_folder(unit_tests)
target_link_libraries(unit_tests PRIVATE test_support GTest::gtest_main)

# Runs the tests of unit_tests that FILTER selects, as one test of ctest.
function(lockstep_add_unit_tests name filter)
  add_test(NAME ${name} COMMAND unit_tests --gtest_brief=1 --gtest_filter=${filter})
  set_tests_properties(${name} PROPERTIES TIMEOUT 600)
endfunction()

# The engine's tests stand apart, as the part that CI also runs under the sanitizers.
string(JOIN : engine_tests Anomaly.* Checkpoint.* CpuDevices.* DeviceScatter.* DeviceStreams.*
       Engine.* Function.* Grad* Hooks.* InPlace.* Inspect.* Observer.* Reentrance.* NodeArena.*)
lockstep_add_unit_tests(engine ${engine_tests})
lockstep_add_unit_tests(unit -${engine_tests})
# Those use the widest vectors that the processor has. The others have kernels of their own.
string(JOIN : kernel_tests Product.* Fused* BatchNormInOnePass.* Convolution3x3.* Optimizers.*
       *LongSums.* SpecialValues.* Table/LargeOp.*)
foreach(vectors avx2 baseline)
  lockstep_add_unit_tests(kernels.${vectors} ${kernel_tests})
  set_tests_properties(kernels.${vectors} PROPERTIES ENVIRONMENT LOCKSTEP_VECTORS=${vectors})
endforeach()

add_executable(distributed_tests support/distributed_main.cpp)
lockstep_compile_by_folder(distributed_tests)
target_link_libraries(distributed_tests PRIVATE test_support)
include(support/distributed.cmake)
include(support/python.cmake)

set(folders cuda/host cuda cuda/nccl hosts array files autograd ops nn devices comm reducer train
            interop manual)
if(LOCKSTEP_EXAMPLES)
  list(APPEND folders examples gpt2 watchdog launcher)
endif()
set(LOCKSTEP_TEST_FOLDERS ".*" CACHE STRING "A pattern of the folders of tests/ to build")
list(FILTER folders INCLUDE REGEX "^(${LOCKSTEP_TEST_FOLDERS})$")
foreach(folder IN LISTS folders)
  add_subdirectory(${folder})
endforeach()
