add_executable(tiny tiny.cpp)
target_link_libraries(tiny PRIVATE lockstep::lockstep)
target_compile_options(tiny PRIVATE -O0)

# It links only if the library exports all that the templates of its headers call.
add_executable(templates templates.cpp)
target_link_libraries(templates PRIVATE lockstep::lockstep)
target_compile_options(templates PRIVATE -O0)

foreach(name doctor failures install interruptions lessons output results same_bits vectors wire)
  lockstep_add_python_test(examples.${name} test_${name}.py)
endforeach()
