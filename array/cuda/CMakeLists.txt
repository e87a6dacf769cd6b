# Makes TARGET a liblockstep_cuda.so in FOLDER, from the host's part of the backend. The caller
# adds the kernels, and a CUDA to link to.
function(lockstep_add_cuda_plugin target folder)
  set(sources backend.cpp blas.cpp nvidia.cpp profiler.cpp)
  list(TRANSFORM sources PREPEND ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/)
  lockstep_add_plugin(${target} cuda ${folder} ${sources})
endfunction()

file(GLOB kernels CONFIGURE_DEPENDS *.cu)
set(LOCKSTEP_CUDA_KERNELS ${kernels} CACHE INTERNAL "")

if(NOT LOCKSTEP_CUDA)
  return()
endif()

if(LOCKSTEP_UNITY)
  # CMake has unity builds for CUDA only from version 3.31.
  list(TRANSFORM kernels REPLACE ".*/(.*)" "#include <lockstep/array/cuda/\\1>\n")
  string(JOIN "" includes ${kernels})
  set(kernels ${CMAKE_CURRENT_BINARY_DIR}/kernels.cu)
  file(CONFIGURE OUTPUT ${kernels} CONTENT "${includes}")
endif()

# Kernels call constexpr functions that are not marked for the device, such as std::array's. The PTX
# is left as text, so that a test can read it.
set(nvcc_options --expt-relaxed-constexpr --no-compress
                 -Xcompiler=-Wall,-Wextra,-Wshadow,-Wno-missing-field-initializers)
if(LOCKSTEP_WERROR)
  list(APPEND nvcc_options -Werror=all-warnings)
endif()

lockstep_add_cuda_plugin(lockstep_cuda $<TARGET_FILE_DIR:lockstep>)
target_sources(lockstep_cuda PRIVATE ${kernels})
target_compile_options(lockstep_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${nvcc_options}>")
target_link_libraries(lockstep_cuda PRIVATE CUDA::cudart CUDA::cublas)
set_target_properties(lockstep_cuda PROPERTIES INSTALL_RPATH $ORIGIN INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS lockstep_cuda LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})

add_subdirectory(nvidia)
