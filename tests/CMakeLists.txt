find_package(GTest REQUIRED)

# A twin of liblockstep.so that exports everything, for tests of internals. It has the same SONAME,
# so that plugins bind to it, and links to the plugins lie beside it.
get_property(parts GLOBAL PROPERTY LOCKSTEP_PARTS)
add_library(lockstep_for_tests SHARED)
target_link_libraries(lockstep_for_tests PRIVATE ${parts})
target_include_directories(lockstep_for_tests INTERFACE
  $<TARGET_PROPERTY:lockstep,INTERFACE_INCLUDE_DIRECTORIES>)
get_target_property(soversion lockstep SOVERSION)
set_target_properties(lockstep_for_tests PROPERTIES
  OUTPUT_NAME lockstep SOVERSION ${soversion} LIBRARY_OUTPUT_DIRECTORY lib)
file(MAKE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/lib)
foreach(plugin lockstep_cuda lockstep_nccl lockstep_nvidia lockstep_hdf5 lockstep_images lockstep_zip)
  if(TARGET ${plugin})
    file(CREATE_LINK ../../lib${plugin}.so ${CMAKE_CURRENT_BINARY_DIR}/lib/lib${plugin}.so SYMBOLIC)
  endif()
endforeach()

add_library(test_framework INTERFACE)
target_include_directories(test_framework INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(test_framework INTERFACE fmt::fmt GTest::gtest)
# Tests spend their time in the library, so optimising them would only slow the build.
target_compile_options(test_framework INTERFACE -O0)

add_library(test_support INTERFACE)
target_link_libraries(test_support INTERFACE lockstep_for_tests test_framework)

# Makes a file or folder of the sources what test::fixture_path(NAME) finds.
function(lockstep_add_fixture name source)
  file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/tests/fixtures)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/${source} ${PROJECT_BINARY_DIR}/tests/fixtures/${name}
       SYMBOLIC)
endfunction()

# Two binaries hold every GoogleTest, to keep the build short. Each folder adds its sources.
add_executable(unit_tests)
lockstep_compile_by_folder(unit_tests)

# Other folders use these too, also in a build that leaves ops/ out.
add_library(op_inputs STATIC ops/inputs.cpp)
target_link_libraries(op_inputs PUBLIC test_support)
target_link_libraries(unit_tests PRIVATE op_inputs)
lockstep_add_fixture(pytorch_answers.safetensors ops/pytorch_answers.safetensors)
target_link_libraries(unit_tests PRIVATE test_support GTest::gtest_main)
foreach(plugin lockstep_hdf5 lockstep_images lockstep_zip)
  if(TARGET ${plugin})
    add_dependencies(unit_tests ${plugin})
  endif()
endforeach()

# Runs the tests of unit_tests that FILTER selects, as one test of ctest.
function(lockstep_add_unit_tests name filter)
  add_test(NAME ${name} COMMAND unit_tests --gtest_brief=1 --gtest_filter=${filter})
  set_tests_properties(${name} PROPERTIES TIMEOUT 600)
endfunction()

lockstep_add_unit_tests(unit *)
set_property(TEST unit APPEND PROPERTY ENVIRONMENT
             "TSAN_OPTIONS=suppressions='${CMAKE_CURRENT_SOURCE_DIR}/support/tsan.supp'")
# That run uses the widest vectors that the processor has. The others have kernels of their own.
string(JOIN : kernel_tests Product.* Fused* BatchNormInOnePass.* Convolution3x3.* Optimizers.*
       CpuOpKernels.* Elementwise.* *LongSums.* SpecialValues.* Table/LargeOp.*)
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
  list(APPEND folders examples gpt2 real_models watchdog launcher site)
endif()
set(LOCKSTEP_TEST_FOLDERS ".*" CACHE STRING "A pattern of the folders of tests/ to build")
set(LOCKSTEP_TEST_FOLDERS_EXCEPT "" CACHE STRING "A pattern of those to leave out")
list(FILTER folders INCLUDE REGEX "^(${LOCKSTEP_TEST_FOLDERS})$")
list(FILTER folders EXCLUDE REGEX "^(${LOCKSTEP_TEST_FOLDERS_EXCEPT})$")
foreach(folder IN LISTS folders)
  add_subdirectory(${folder})
endforeach()

# A distributed suite that no folder has named still runs.
get_property(filters GLOBAL PROPERTY LOCKSTEP_DISTRIBUTED_FILTERS)
list(JOIN filters : named)
target_sources(distributed_tests PRIVATE support/world_test.cpp)
lockstep_add_distributed_tests(remaining *-${named}:MixedVectors.* RANKS 2)
