lockstep_add_layer(array
  USES base
  FOLDERS backend core cpu files
  MORE_HEADERS files/idx.h files/npy.h files/safetensors.h
  LIBRARIES lockstep_dnnl nlohmann_json::nlohmann_json OpenMP::OpenMP_CXX ZLIB::ZLIB)

# Integers wrap around, as in PyTorch.
target_compile_options(lockstep_array PRIVATE
  "$<$<COMPILE_LANGUAGE:CXX>:${LOCKSTEP_VECTOR_OPTIONS};-fwrapv>")

set_source_files_properties(version.cpp PROPERTIES
  COMPILE_DEFINITIONS LOCKSTEP_VERSION="${PROJECT_VERSION}")

add_subdirectory(cuda)
