# What mpirun needs to start a job on this machine alone: as any user, with more ranks than cores,
# with no ssh, with no network but loopback, and in a container that denies ptrace.
set(LOCKSTEP_MPIRUN_ENVIRONMENT
  OMPI_ALLOW_RUN_AS_ROOT=1
  OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
  OMPI_MCA_rmaps_base_oversubscribe=1
  PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe
  OMPI_MCA_hwloc_base_binding_policy=none
  PRTE_MCA_hwloc_default_binding_policy=none
  OMPI_MCA_plm_rsh_agent=false
  PRTE_MCA_plm_ssh_agent=false
  OMPI_MCA_pml=ob1
  OMPI_MCA_btl=self,vader
  OMPI_MCA_btl_vader_single_copy_mechanism=none
  OMPI_MCA_btl_tcp_if_include=lo
  OMPI_MCA_oob_tcp_if_include=lo
  UCX_NET_DEVICES=lo
  LOCKSTEP_TIMEOUT=60)
if(LOCKSTEP_SANITIZE)
  # Open MPI leaks from plug-ins that it has unloaded, which no suppression can name, and its
  # hooks on mmap collide with the sanitizers' own.
  list(APPEND LOCKSTEP_MPIRUN_ENVIRONMENT ASAN_OPTIONS=detect_leaks=0 OMPI_MCA_memory=^patcher
       "TSAN_OPTIONS=suppressions='${CMAKE_CURRENT_LIST_DIR}/tsan.supp'")
endif()

# Runs the tests of distributed_tests that FILTER selects under mpirun, as one test of ctest,
# NAME.npN, for each number of RANKS. ENVIRONMENT adds variables.
function(lockstep_add_distributed_tests name filter)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" "" "RANKS;ENVIRONMENT")
  set(environment ${LOCKSTEP_MPIRUN_ENVIRONMENT} ${arg_ENVIRONMENT})
  set_property(GLOBAL APPEND PROPERTY LOCKSTEP_DISTRIBUTED_FILTERS ${filter})
  foreach(ranks IN LISTS arg_RANKS)
    add_test(NAME ${name}.np${ranks} COMMAND ${MPIEXEC_EXECUTABLE} -n ${ranks}
             $<TARGET_FILE:distributed_tests> --gtest_brief=1 --gtest_filter=${filter})
    set_tests_properties(${name}.np${ranks} PROPERTIES
      ENVIRONMENT "${environment}" PROCESSORS ${ranks} TIMEOUT 600)
  endforeach()
endfunction()
