add_executable(tiny tiny.cpp)
target_link_libraries(tiny PRIVATE lockstep::lockstep)
target_compile_options(tiny PRIVATE -O0)

foreach(name doctor failures install interruptions lessons output results same_bits vectors wire)
  lockstep_add_python_test(examples.${name} test_${name}.py)
endforeach()
