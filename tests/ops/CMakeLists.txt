add_library(op_table STATIC composed_rows.cpp table.cpp)
lockstep_compile_by_folder(op_table)
target_link_libraries(op_table PUBLIC op_inputs)

# Feeds make_fixture.py.
add_executable(describe_table describe_table.cpp)
target_link_libraries(describe_table PRIVATE op_table)

target_sources(unit_tests PRIVATE composed_edges_test.cpp cpu_kernels_test.cpp edges_test.cpp
               elementwise_test.cpp fused_test.cpp large_test.cpp long_sums_test.cpp
               op_kernels_test.cpp table_test.cpp)
target_link_libraries(unit_tests PRIVATE op_table)
