find_path(LOCKSTEP_DLPACK_INCLUDE_DIR dlpack/dlpack.h REQUIRED)

lockstep_add_layer(interop
  USES reducer
  FOLDERS c
  MORE_HEADERS lockstep.f90 torch/gradient.h torch/pass.h torch/placement.h torch/replicated.h
               torch/synchronizer.h
  LIBRARIES MPI::MPI_CXX)
target_include_directories(lockstep_interop SYSTEM PRIVATE ${LOCKSTEP_DLPACK_INCLUDE_DIR})

# Only the adapter's test and benchmark use it. LibTorch's own CMake package is passed over, since
# it would put its protobuf in place of the library's.
set(LOCKSTEP_LIBTORCH "" CACHE PATH "The prefix of a LibTorch to test and measure the adapter with")
if(LOCKSTEP_LIBTORCH)
  add_library(lockstep_libtorch INTERFACE)
  target_include_directories(lockstep_libtorch SYSTEM INTERFACE
    ${LOCKSTEP_LIBTORCH}/include ${LOCKSTEP_LIBTORCH}/include/torch/csrc/api/include)
  target_link_libraries(lockstep_libtorch INTERFACE
    lockstep::lockstep ${LOCKSTEP_LIBTORCH}/lib/libtorch_cpu.so ${LOCKSTEP_LIBTORCH}/lib/libc10.so)
  # It may bring a newer C++ runtime than the compiler's, which only the loader needs to see.
  target_link_options(lockstep_libtorch INTERFACE LINKER:--allow-shlib-undefined)
endif()
