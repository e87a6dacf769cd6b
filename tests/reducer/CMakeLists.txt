target_sources(distributed_tests PRIVATE ddp_test.cpp)

lockstep_add_distributed_tests(reducer Reducer* RANKS 1 2 3 4)
