target_sources(unit_tests PRIVATE shape_test.cpp)
