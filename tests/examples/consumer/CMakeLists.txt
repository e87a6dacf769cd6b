# A user's project. test_install.py copies it out of the tree, along with examples/hello.cpp.
cmake_minimum_required(VERSION 3.22)
project(hello CXX)

find_package(lockstep CONFIG REQUIRED)
add_executable(hello hello.cpp)
target_link_libraries(hello PRIVATE lockstep::lockstep)
