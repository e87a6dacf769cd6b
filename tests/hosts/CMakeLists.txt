lockstep_add_python_test(hosts.fixture test_fixture.py)
if(LOCKSTEP_EXAMPLES)
  lockstep_add_python_test(hosts.mpirun test_mpirun.py)
endif()
