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
