# A oneDNN from conda-forge needs the libstdc++ beside it, which may be newer than the compiler's.
# A process has only the one that its program names, so every program must then link that one.
include(CheckCXXSourceCompiles)
include(CMakePushCheckState)

cmake_path(REPLACE_FILENAME DNNL_LIBRARY libstdc++.so.6 OUTPUT_VARIABLE runtime)
cmake_path(GET runtime PARENT_PATH runtime_dir)
set(runtime_flags "")  # For pkg-config.
if(NOT EXISTS ${runtime} OR runtime_dir IN_LIST CMAKE_CXX_IMPLICIT_LINK_DIRECTORIES)
  return()
endif()

cmake_push_check_state(RESET)
set(CMAKE_REQUIRED_LIBRARIES lockstep_dnnl)
check_cxx_source_compiles("
  #include <oneapi/dnnl/dnnl.h>
  #include <string>
  int main() { return std::string(dnnl_version()->hash).empty(); }" LOCKSTEP_DNNL_FITS_LIBSTDCXX)
cmake_pop_check_state()

if(NOT LOCKSTEP_DNNL_FITS_LIBSTDCXX)
  target_link_libraries(lockstep PUBLIC ${runtime})
  set(runtime_flags " ${runtime} -Wl,-rpath,${runtime_dir}")
endif()
