add_executable(gpt2 config.cpp folder.cpp main.cpp)
lockstep_compile_by_folder(gpt2)
set_target_properties(gpt2 PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/examples)
# It spends its time in the library, so optimising it further would only slow the build.
target_compile_options(gpt2 PRIVATE -O1)
target_link_libraries(gpt2 PRIVATE lockstep::lockstep fmt::fmt nlohmann_json::nlohmann_json)
