add_executable(gpt_bench gpt_bench.cpp)
target_include_directories(gpt_bench PRIVATE ${PROJECT_SOURCE_DIR}/examples)
target_link_libraries(gpt_bench PRIVATE lockstep::lockstep)

add_executable(count_gpus gpu/count_gpus.cpp)
target_link_libraries(count_gpus PRIVATE lockstep::lockstep)

add_subdirectory(libtorch)
