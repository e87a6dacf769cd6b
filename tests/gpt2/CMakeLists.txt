find_package(Python3 3.10 REQUIRED COMPONENTS Interpreter)

add_test(NAME examples.gpt2 COMMAND Python3::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/test_gpt2.py)
set_tests_properties(examples.gpt2 PROPERTIES
  TIMEOUT 600
  ENVIRONMENT "LOCKSTEP_BUILD=${PROJECT_BINARY_DIR};PYTHONPATH=${PROJECT_SOURCE_DIR}/tests/examples")
