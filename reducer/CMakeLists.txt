lockstep_add_layer(reducer
  USES comm nn
  FOLDERS core ddp deterministic exchange)

set_source_files_properties(exchange/low_rank.cpp PROPERTIES
  COMPILE_OPTIONS "${LOCKSTEP_VECTOR_OPTIONS};-fopenmp-simd")
