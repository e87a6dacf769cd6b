find_package(rapidcheck REQUIRED)

target_sources(unit_tests PRIVATE
  atomic_save_test.cpp data_files_test.cpp idx_test.cpp npy_test.cpp properties_test.cpp
  safetensors_test.cpp)
lockstep_add_fixture(files fixtures)
lockstep_add_fixture(data data)
target_link_libraries(unit_tests PRIVATE rapidcheck ZLIB::ZLIB)

# libFuzzer comes with Clang. docs/development.md shows how to run these.
if(LOCKSTEP_SANITIZE MATCHES fuzzer-no-link)
  foreach(format idx npy safetensors)
    add_executable(fuzz_${format} fuzz.cpp)
    target_compile_definitions(fuzz_${format} PRIVATE FUZZED_LOADER=load_${format})
    target_link_libraries(fuzz_${format} PRIVATE lockstep_array lockstep_base fmt::fmt)
    target_link_options(fuzz_${format} PRIVATE -fsanitize=fuzzer)
  endforeach()
else()
  # Compiled all the same, so that it cannot rot.
  add_library(fuzz_entry OBJECT fuzz.cpp)
  target_compile_definitions(fuzz_entry PRIVATE FUZZED_LOADER=load_npy)
  target_link_libraries(fuzz_entry PRIVATE lockstep_array lockstep_base fmt::fmt)
endif()
