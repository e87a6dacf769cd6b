add_executable(fragile fragile.cpp)
target_link_libraries(fragile PRIVATE lockstep::lockstep)
target_compile_options(fragile PRIVATE -O0)

foreach(name agents blame elastic local recovery signals takeover)
  lockstep_add_python_test(launcher.${name} test_${name}.py)
endforeach()
