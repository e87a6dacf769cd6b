foreach(source engine_bench gpt_bench model_bench gpu/count_gpus)
  get_filename_component(target ${source} NAME)
  add_executable(${target} ${source}.cpp)
  target_link_libraries(${target} PRIVATE lockstep::lockstep)
endforeach()
target_include_directories(gpt_bench PRIVATE ${PROJECT_SOURCE_DIR}/examples)

add_executable(fma_peak fma_peak.cpp)

add_executable(by_hand by_hand/main.cpp)
target_include_directories(by_hand PRIVATE ${PROJECT_SOURCE_DIR}/examples)
target_link_libraries(by_hand PRIVATE lockstep::lockstep)
# Its time goes into the library, so optimising it further would only slow the build.
target_compile_options(by_hand PRIVATE -O1)

add_subdirectory(libtorch)
add_subdirectory(opinfo)

add_executable(bare_mpi many_ranks/bare.cpp)
target_link_libraries(bare_mpi PRIVATE MPI::MPI_CXX)
add_executable(one_step many_ranks/one_step.cpp)
target_link_libraries(one_step PRIVATE lockstep::lockstep)
# It does not link MPI, or the library would take the program for one that calls MPI itself.
add_library(count_messages MODULE many_ranks/count_messages.cpp)
target_link_libraries(count_messages PRIVATE lockstep_mpi_headers)
