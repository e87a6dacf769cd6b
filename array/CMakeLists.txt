lockstep_add_layer(array
  HEADERS array.h device.h dtype.h error.h gpu.h memory.h random.h shape.h threads.h version.h
  SOURCES access.cpp allocator.cpp array.cpp backend.cpp compute.cpp device.cpp dtype.cpp
          event.cpp fork.cpp geometry.cpp journal.cpp plugin.cpp print.cpp process.cpp random.cpp
          shape.cpp threads.cpp timeline.cpp transfer.cpp version.cpp views.cpp
          cpu/attention.cpp cpu/backend.cpp cpu/convert.cpp cpu/gemm.cpp cpu/index.cpp cpu/map.cpp
          cpu/normalize.cpp cpu/onednn.cpp cpu/optimizers.cpp cpu/parallel.cpp cpu/pooling.cpp
          cpu/random.cpp cpu/reduce.cpp cpu/softmax.cpp cpu/tiles.cpp cpu/vectorized.cpp
          cpu/windows.cpp cpu/winograd.cpp cpu/worker.cpp
          cuda/loader.cpp
  LIBRARIES lockstep_dnnl OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})

# Integers wrap around, as in PyTorch.
target_compile_options(lockstep_array PRIVATE
  "$<$<COMPILE_LANGUAGE:CXX>:${LOCKSTEP_VECTOR_OPTIONS};-fwrapv>")

set_source_files_properties(version.cpp PROPERTIES
  COMPILE_DEFINITIONS LOCKSTEP_VERSION="${PROJECT_VERSION}")

add_subdirectory(cuda)
add_subdirectory(files)
