foreach(example
    hello
    mlp)
  add_executable(${example} ${example}.cpp)
  target_link_libraries(${example} PRIVATE lockstep::lockstep)
endforeach()
