target_sources(distributed_tests PRIVATE
  accumulation_test.cpp atomic_step_test.cpp buckets_test.cpp buffers_test.cpp collectives_test.cpp
  data_parallel_test.cpp ddp_test.cpp fully_sharded_test.cpp guards_test.cpp mixed_vectors_test.cpp power_sgd_test.cpp property_test.cpp
  sharded_optimizer_test.cpp shards_test.cpp wire_test.cpp)

lockstep_add_distributed_tests(reducer Reducer* RANKS 1 2 3 4)
lockstep_add_distributed_tests(reducer_on_streams Reducer* RANKS 2
  ENVIRONMENT LOCKSTEP_TEST_DEVICES=cpu LOCKSTEP_TEST_SEEDS=4)

set(mixed_rank $<TARGET_FILE:distributed_tests> --gtest_brief=1 --gtest_filter=MixedVectors.*)
add_test(NAME mixed_vectors COMMAND ${MPIEXEC_EXECUTABLE}
         -n 1 env LOCKSTEP_VECTORS=avx2 ${mixed_rank} : -n 1 ${mixed_rank})
set_tests_properties(mixed_vectors PROPERTIES
  ENVIRONMENT "${LOCKSTEP_MPIRUN_ENVIRONMENT}" PROCESSORS 2 TIMEOUT 600)
