target_sources(unit_tests PRIVATE
  flags_test.cpp mnist_test.cpp progress_test.cpp report_test.cpp run_test.cpp sampler_test.cpp
  text_test.cpp)

target_sources(unit_tests PRIVATE outputs_test.cpp saved_state_test.cpp)
lockstep_add_fixture(state_format_1 state_format_1)
lockstep_add_fixture(files ../files/fixtures)

target_sources(distributed_tests PRIVATE
  ranks_test.cpp run_ranks_test.cpp saved_ranks_test.cpp sharded_state_test.cpp timing_test.cpp)
lockstep_add_distributed_tests(train Train* RANKS 1 2 3)
lockstep_add_distributed_tests(train_on_two_machines Train/LargeStates.AMachine* RANKS 4)

target_sources(unit_tests PRIVATE arrays_test.cpp loader_test.cpp metrics_test.cpp)
target_sources(distributed_tests PRIVATE loader_ranks_test.cpp real_work_test.cpp)
