target_sources(unit_tests PRIVATE autocast_test.cpp scatter_gather_test.cpp streams_test.cpp)
