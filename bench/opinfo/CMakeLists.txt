# Only `run` builds it, since it is of no use without PyTorch.
add_executable(opinfo_driver EXCLUDE_FROM_ALL driver.cpp nn_ops.cpp tensor_ops.cpp)
lockstep_compile_by_folder(opinfo_driver)
target_link_libraries(opinfo_driver PRIVATE lockstep::lockstep nlohmann_json::nlohmann_json)
# Its time goes into the library, so optimising it would only slow the build.
target_compile_options(opinfo_driver PRIVATE -O0)
