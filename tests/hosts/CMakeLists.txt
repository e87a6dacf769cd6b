# Adds a Python test that uses on_hosts.py. Where it cannot make hosts, ctest shows it as skipped.
function(lockstep_add_hosts_test name script)
  find_package(Python3 3.10 REQUIRED COMPONENTS Interpreter)
  set(modules ${PROJECT_SOURCE_DIR}/tests/hosts:${PROJECT_SOURCE_DIR}/tests/examples)
  add_test(NAME ${name} COMMAND Python3::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/${script})
  set_tests_properties(${name} PROPERTIES
    TIMEOUT 600
    SKIP_RETURN_CODE 77
    ENVIRONMENT "LOCKSTEP_BUILD=${PROJECT_BINARY_DIR};PYTHONPATH=${modules}")
endfunction()

lockstep_add_hosts_test(hosts.fixture test_fixture.py)
if(LOCKSTEP_EXAMPLES)
  lockstep_add_hosts_test(hosts.mpirun test_mpirun.py)
endif()
