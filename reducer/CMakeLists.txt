lockstep_add_layer(reducer
  USES comm nn
  HEADERS bucket_hook.h collectives.h data_parallel.h ddp.h replicas.h sharded_optimizer.h shards.h
          step_stats.h sync_batch_norm.h wire.h
  SOURCES agreement.cpp bucket_size.cpp buffer_reducer.cpp buffer_rollback.cpp collectives.cpp
          ddp.cpp followers.cpp
          layout.cpp ledger.cpp low_rank.cpp parameter_sink.cpp power_sgd.cpp reducer.cpp
          reducer_exchange.cpp reducer_history.cpp reducer_wire.cpp replicas.cpp
          sharded_backward.cpp sharded_optimizer.cpp sync_batch_norm.cpp synchronizer.cpp
          tree_sum.cpp)

set_source_files_properties(low_rank.cpp PROPERTIES
  COMPILE_OPTIONS "${LOCKSTEP_VECTOR_OPTIONS};-fopenmp-simd")
