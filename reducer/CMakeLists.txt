# The Reducer knows arrays and groups alone, so that other frameworks can use it.
lockstep_add_part(reducer_core
  USES comm
  FOLDERS core exchange)

lockstep_add_layer(reducer
  USES nn reducer_core
  FOLDERS ddp deterministic fully_sharded sharded)

lockstep_expose(reducer include_dir)
target_include_directories(lockstep_reducer_core PUBLIC ${include_dir})
set_source_files_properties(exchange/power_sgd.cpp PROPERTIES
  COMPILE_OPTIONS "${LOCKSTEP_VECTOR_OPTIONS};-fopenmp-simd")

# GCC warns that ThreadSanitizer ignores fences. These order memory between processes, which it
# cannot see in any case.
if(LOCKSTEP_SANITIZE MATCHES thread AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  set_source_files_properties(sharded/undo_log.cpp PROPERTIES COMPILE_OPTIONS -Wno-tsan)
endif()
