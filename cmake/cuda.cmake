# Finds the CUDA toolkit. Only plugins are built with it, so nothing else changes when it is absent.

include(CheckLanguage)
if(NOT DEFINED LOCKSTEP_CUDA)
  check_language(CUDA)
  find_package(CUDAToolkit 12 QUIET)
endif()
if(CMAKE_CUDA_COMPILER AND CUDAToolkit_FOUND)
  set(has_cuda_toolkit ON)
endif()
option(LOCKSTEP_CUDA "Build the plugins for NVIDIA GPUs" ${has_cuda_toolkit})

if(LOCKSTEP_CUDA)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    # The PTX of the last lets newer GPUs compile the kernels for themselves.
    set(CMAKE_CUDA_ARCHITECTURES "80-real;90" CACHE STRING "The GPUs to compile for")
  endif()
  if(CCACHE_PROGRAM AND NOT DEFINED CMAKE_CUDA_COMPILER_LAUNCHER)
    set(CMAKE_CUDA_COMPILER_LAUNCHER ${CCACHE_PROGRAM})
  endif()
  # All plugins then share one runtime.
  set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)
  enable_language(CUDA)
  set(CMAKE_CUDA_STANDARD 20)
  if(CMAKE_VERSION VERSION_LESS 3.25.2)
    # It does not know that nvcc has C++20.
    set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
    set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  endif()
  find_package(CUDAToolkit 12 REQUIRED)
endif()
