find_package(rapidcheck REQUIRED)

target_sources(unit_tests PRIVATE
  allocator_test.cpp product_test.cpp random_test.cpp shape_test.cpp values_test.cpp views_test.cpp)
target_link_libraries(unit_tests PRIVATE rapidcheck)
