foreach(source engine_bench gpt_bench model_bench gpu/count_gpus)
  get_filename_component(target ${source} NAME)
  add_executable(${target} ${source}.cpp)
  target_link_libraries(${target} PRIVATE lockstep::lockstep)
endforeach()
target_include_directories(gpt_bench PRIVATE ${PROJECT_SOURCE_DIR}/examples)

add_subdirectory(libtorch)
add_subdirectory(opinfo)
