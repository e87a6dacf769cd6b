cmake_minimum_required(VERSION 3.22)

find_program(CCACHE_PROGRAM ccache)
if(CCACHE_PROGRAM AND NOT DEFINED CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE_PROGRAM})
endif()

project(lockstep VERSION 0.2.0 LANGUAGES CXX
        DESCRIPTION "A runtime for distributed data-parallel training")

if(PROJECT_IS_TOP_LEVEL)  # Otherwise the name is the parent's.
  option(BUILD_TESTING "Build the tests" ON)
endif()
option(LOCKSTEP_EXAMPLES "Build the examples" ${PROJECT_IS_TOP_LEVEL})
option(LOCKSTEP_PYTHON "Build the extension module of the Python package" OFF)
option(LOCKSTEP_WERROR "Treat warnings as errors" ${PROJECT_IS_TOP_LEVEL})
set(LOCKSTEP_SANITIZE "" CACHE STRING "What to pass to -fsanitize=, such as address,undefined")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

include(GNUInstallDirs)
include(cmake/compiler.cmake)
include(cmake/dependencies.cmake)
include(cmake/grpc.cmake)
include(cmake/cuda.cmake)
include(cmake/unity.cmake)
include(cmake/layers.cmake)

add_library(lockstep SHARED)
add_library(lockstep::lockstep ALIAS lockstep)
target_link_options(lockstep PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map)
set_target_properties(lockstep PROPERTIES LINK_DEPENDS ${PROJECT_SOURCE_DIR}/cmake/exports.map)
lockstep_expose(lockstep.h umbrella_include)
target_include_directories(lockstep INTERFACE $<BUILD_INTERFACE:${umbrella_include}>)

add_subdirectory(base)
add_subdirectory(array)
add_subdirectory(autograd)
add_subdirectory(nn)
add_subdirectory(comm)
add_subdirectory(reducer)
add_subdirectory(train)
add_subdirectory(interop)
add_subdirectory(launcher)

include(cmake/install.cmake)

if(LOCKSTEP_PYTHON)
  add_subdirectory(interop/python)
endif()

if(LOCKSTEP_EXAMPLES)
  add_subdirectory(examples)
  add_subdirectory(bench)
endif()

if(PROJECT_IS_TOP_LEVEL AND BUILD_TESTING)
  enable_testing()
  add_subdirectory(tests)
endif()
