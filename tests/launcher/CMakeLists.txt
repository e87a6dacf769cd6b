find_package(Python3 3.10 REQUIRED COMPONENTS Interpreter)

foreach(name local signals agents)
  add_test(NAME launcher.${name}
    COMMAND Python3::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/test_${name}.py)
  set_tests_properties(launcher.${name} PROPERTIES
    TIMEOUT 600
    ENVIRONMENT
      "LOCKSTEP_BUILD=${PROJECT_BINARY_DIR};PYTHONPATH=${PROJECT_SOURCE_DIR}/tests/examples")
endforeach()

lockstep_add_hosts_test(launcher.hosts test_elastic.py)
