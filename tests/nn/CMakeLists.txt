target_sources(unit_tests PRIVATE layers_test.cpp lbfgs_test.cpp module_test.cpp optimizer_test.cpp
  schedule_test.cpp)
