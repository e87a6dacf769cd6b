# Makes TARGET a liblockstep_nccl.so in FOLDER. The caller adds an NCCL and a CUDA to link to.
function(lockstep_add_nccl_plugin target folder)
  lockstep_add_plugin(${target} nccl ${folder} ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/communicator.cpp)
endfunction()

if(NOT LOCKSTEP_CUDA)
  return()
endif()

find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS} ENV NCCL_ROOT
          PATH_SUFFIXES include)
find_library(NCCL_LIBRARY nccl HINTS ${CUDAToolkit_LIBRARY_DIR} ENV NCCL_ROOT PATH_SUFFIXES lib)
if(NOT NCCL_INCLUDE_DIR OR NOT NCCL_LIBRARY)
  message(STATUS "NCCL was not found (set NCCL_ROOT), so GPUs will exchange through the host")
  return()
endif()

lockstep_add_nccl_plugin(lockstep_nccl $<TARGET_FILE_DIR:lockstep>)
target_include_directories(lockstep_nccl SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
target_link_libraries(lockstep_nccl PRIVATE ${NCCL_LIBRARY} CUDA::cudart)
set_target_properties(lockstep_nccl PROPERTIES INSTALL_RPATH $ORIGIN INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS lockstep_nccl LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
