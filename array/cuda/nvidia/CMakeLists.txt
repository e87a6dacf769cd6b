find_path(CUDNN_INCLUDE_DIR cudnn.h HINTS ${CUDAToolkit_INCLUDE_DIRS} ENV CUDNN_ROOT
          PATH_SUFFIXES include)
find_library(CUDNN_LIBRARY cudnn HINTS ${CUDAToolkit_LIBRARY_DIR} ENV CUDNN_ROOT PATH_SUFFIXES lib)
find_path(CUDNN_FRONTEND_INCLUDE_DIR cudnn_frontend.h HINTS ${CUDNN_INCLUDE_DIR})
if(NOT CUDNN_INCLUDE_DIR OR NOT CUDNN_LIBRARY OR NOT CUDNN_FRONTEND_INCLUDE_DIR)
  message(STATUS "cuDNN 9 or its frontend was not found (set CUDNN_ROOT and "
                 "CUDNN_FRONTEND_INCLUDE_DIR), so GPUs will use slower attention and convolution")
  return()
endif()

lockstep_add_plugin(lockstep_nvidia nvidia $<TARGET_FILE_DIR:lockstep>
                    attention.cpp convolution.cpp cudnn.cpp linear.cpp)
target_include_directories(lockstep_nvidia SYSTEM PRIVATE
                           ${CUDNN_INCLUDE_DIR} ${CUDNN_FRONTEND_INCLUDE_DIR})
target_compile_definitions(lockstep_nvidia PRIVATE CUDNN_FRONTEND_SKIP_JSON_LIB)
# The frontend is large, and only describes graphs.
target_compile_options(lockstep_nvidia PRIVATE -O1)
target_link_libraries(lockstep_nvidia PRIVATE ${CUDNN_LIBRARY} CUDA::cublasLt CUDA::cudart CUDA::nvrtc)
set_target_properties(lockstep_nvidia PROPERTIES INSTALL_RPATH $ORIGIN INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS lockstep_nvidia LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
