lockstep_add_python_test(examples.gpt2 test_gpt2.py)
