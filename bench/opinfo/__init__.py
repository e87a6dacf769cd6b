"""Compares Lockstep's ops with PyTorch's, on the samples of PyTorch's test databases and more.

A case is a Python function of tensors. PyTorch runs it while a Trace records its calls, and the
driver, a C++ program, repeats those calls in Lockstep. `run` beside this file is the command.
"""
