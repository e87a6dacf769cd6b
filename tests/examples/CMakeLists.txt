find_package(Python3 3.10 REQUIRED COMPONENTS Interpreter)

add_executable(tiny tiny.cpp)
target_link_libraries(tiny PRIVATE lockstep::lockstep)
target_compile_options(tiny PRIVATE -O0)

foreach(name results failures output install lessons same_bits interruptions doctor wire)
  add_test(NAME examples.${name}
    COMMAND Python3::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/test_${name}.py)
  set_tests_properties(examples.${name} PROPERTIES
    TIMEOUT 600
    ENVIRONMENT
      "LOCKSTEP_BUILD=${PROJECT_BINARY_DIR};CMAKE_COMMAND=${CMAKE_COMMAND};CXX=${CMAKE_CXX_COMPILER}")
endforeach()
