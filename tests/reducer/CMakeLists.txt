target_sources(distributed_tests PRIVATE
  accumulation_test.cpp buckets_test.cpp collectives_test.cpp data_parallel_test.cpp ddp_test.cpp
  guards_test.cpp power_sgd_test.cpp property_test.cpp sharded_optimizer_test.cpp shards_test.cpp
  wire_test.cpp)

lockstep_add_distributed_tests(reducer Reducer* RANKS 1 2 3 4)
lockstep_add_distributed_tests(reducer_on_streams Reducer* RANKS 2
  ENVIRONMENT LOCKSTEP_TEST_DEVICES=cpu LOCKSTEP_TEST_SEEDS=4)
