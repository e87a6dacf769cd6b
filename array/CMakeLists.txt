lockstep_add_layer(array
  USES base
  FOLDERS backend core cpu files
  MORE_HEADERS files/idx.h files/image.h files/npy.h files/safetensors.h files/stored_array.h
  LIBRARIES lockstep_dnnl nlohmann_json::nlohmann_json OpenMP::OpenMP_CXX ZLIB::ZLIB)

# Integers wrap around, as in PyTorch.
target_compile_options(lockstep_array PRIVATE
  "$<$<COMPILE_LANGUAGE:CXX>:${LOCKSTEP_VECTOR_OPTIONS};-fwrapv>")

# glibc has had vector versions of all these functions since 2.35, and only GCC can be told so.
include(CheckLibraryExists)
check_library_exists(mvec _ZGVdN8v_erfcf "" LOCKSTEP_FOUND_LIBMVEC)
set_source_files_properties(cpu/map.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
if(LOCKSTEP_FOUND_LIBMVEC AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  set_source_files_properties(cpu/map.cpp PROPERTIES COMPILE_DEFINITIONS LOCKSTEP_HAS_LIBMVEC)
endif()

set_source_files_properties(version.cpp PROPERTIES
  COMPILE_DEFINITIONS LOCKSTEP_VERSION="${PROJECT_VERSION}")

find_path(LOCKSTEP_KISSFFT_INCLUDE_DIR kissfft/kissfft.hh)
if(LOCKSTEP_KISSFFT_INCLUDE_DIR)
  # Without that option, each complex product is a call that looks for infinities.
  set_source_files_properties(backend/host_kernels.cpp PROPERTIES
    COMPILE_DEFINITIONS LOCKSTEP_HAS_KISSFFT
    COMPILE_OPTIONS $<$<CXX_COMPILER_ID:GNU>:-fcx-limited-range>)
  target_include_directories(lockstep_array SYSTEM PRIVATE ${LOCKSTEP_KISSFFT_INCLUDE_DIR})
else()
  message(STATUS "KISS FFT was not found, so Fourier transforms will be missing for some lengths and on GPUs")
endif()

add_subdirectory(cuda)
add_subdirectory(files/plugins)
