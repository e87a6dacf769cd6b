target_sources(unit_tests PRIVATE
  checkpoint_test.cpp context_test.cpp engine_test.cpp function_test.cpp in_place_test.cpp inspect_test.cpp
  node_arena_test.cpp reused_weights_test.cpp sink_test.cpp)
# Anomaly mode reports files and lines from debug information.
set_source_files_properties(inspect_test.cpp TARGET_DIRECTORY unit_tests
  PROPERTIES COMPILE_OPTIONS -g)

add_test(NAME autograd.trace COMMAND unit_tests --gtest_filter=Engine.SumsOverEveryPath)
set_tests_properties(autograd.trace PROPERTIES
  ENVIRONMENT LOCKSTEP_TRACE_BACKWARD=1
  PASS_REGULAR_EXPRESSION "backward: mul gives \\[\\] norm 3, \\[\\] norm 3\nbackward: Acc")

if(NOT LOCKSTEP_SANITIZE)
  add_executable(debuggee debuggee.cpp)
  target_link_libraries(debuggee PRIVATE lockstep::lockstep)
  target_compile_options(debuggee PRIVATE -g -O0)
  add_test(NAME autograd.gdb
    COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/gdb_test.sh
            ${PROJECT_SOURCE_DIR}/scripts/lockstep_gdb.py $<TARGET_FILE:debuggee>)
  set_tests_properties(autograd.gdb PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 120)
endif()
