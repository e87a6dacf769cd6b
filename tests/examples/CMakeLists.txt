find_package(Python3 3.10 REQUIRED COMPONENTS Interpreter)

foreach(name results failures output install lessons)
  add_test(NAME examples.${name}
    COMMAND Python3::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/test_${name}.py)
  set_tests_properties(examples.${name} PROPERTIES
    TIMEOUT 600
    ENVIRONMENT
      "LOCKSTEP_BUILD=${PROJECT_BINARY_DIR};CMAKE_COMMAND=${CMAKE_COMMAND};CXX=${CMAKE_CXX_COMPILER}")
endforeach()
