lockstep_add_python_test(examples.real_models test_real_models.py)
if(TARGET lockstep_nccl_on_host)
  lockstep_add_python_test(real_models_on_host_cuda test_on_gpus.py)
endif()
