file(GLOB pages CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/README.md ${PROJECT_SOURCE_DIR}/docs/*.md)
add_custom_command(OUTPUT snippets.cpp
  COMMAND Python3::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/snippets.py snippets.cpp
  DEPENDS snippets.py pages.py ${pages}
  VERBATIM)
add_library(manual_snippets OBJECT ${CMAKE_CURRENT_BINARY_DIR}/snippets.cpp)
target_link_libraries(manual_snippets PRIVATE test_support)
# A snippet may leave a variable unused, or reuse a name of the context.
target_compile_options(manual_snippets PRIVATE -Wno-unused -Wno-shadow)

lockstep_add_python_test(manual test_manual.py)
