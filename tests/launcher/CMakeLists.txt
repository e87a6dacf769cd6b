foreach(name agents blame elastic local signals)
  lockstep_add_python_test(launcher.${name} test_${name}.py)
endforeach()
