# A user's project. test_install.py copies it out of the tree, along with examples/hello.cpp.
cmake_minimum_required(VERSION 3.22)
project(hello CXX)

if(LOCKSTEP_URL)
  include(FetchContent)
  FetchContent_Declare(lockstep GIT_REPOSITORY ${LOCKSTEP_URL} GIT_TAG main)
  FetchContent_MakeAvailable(lockstep)
else()
  find_package(lockstep 0.1 CONFIG REQUIRED)
endif()

add_executable(hello hello.cpp)
target_link_libraries(hello PRIVATE lockstep::lockstep)
