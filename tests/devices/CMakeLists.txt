target_sources(unit_tests PRIVATE scatter_gather_test.cpp streams_test.cpp)
