target_sources(distributed_tests PRIVATE collectives_test.cpp data_parallel_test.cpp ddp_test.cpp
  property_test.cpp)

lockstep_add_distributed_tests(reducer Reducer* RANKS 1 2 3 4)
