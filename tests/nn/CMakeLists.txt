target_sources(unit_tests PRIVATE module_test.cpp optimizer_test.cpp)
