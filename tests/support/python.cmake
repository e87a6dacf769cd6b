find_package(Python3 3.10 REQUIRED COMPONENTS Interpreter)

# Runs SCRIPT, which may import from tests/examples and tests/hosts, as one test of ctest. It shows
# as skipped if it exits with 77, as where it cannot make hosts.
function(lockstep_add_python_test name script)
  add_test(NAME ${name} COMMAND Python3::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/${script})
  set(environment
    LOCKSTEP_BUILD=${PROJECT_BINARY_DIR}
    PYTHONPATH=${PROJECT_SOURCE_DIR}/tests/hosts:${PROJECT_SOURCE_DIR}/tests/examples
    LOCKSTEP_MPIEXEC=${MPIEXEC_EXECUTABLE}
    UCX_NET_DEVICES=lo
    CMAKE_COMMAND=${CMAKE_COMMAND}
    CXX=${CMAKE_CXX_COMPILER})
  set_tests_properties(${name} PROPERTIES
    ENVIRONMENT "${environment}" SKIP_RETURN_CODE 77 TIMEOUT 600)
endfunction()
