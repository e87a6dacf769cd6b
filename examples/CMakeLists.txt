foreach(example hello mlp cnn gpt pinn
                autograd/checkpoint autograd/function autograd/graph autograd/reentrant)
  string(REPLACE / _ target ${example})
  add_executable(${target} ${example}.cpp)
  target_link_libraries(${target} PRIVATE lockstep::lockstep)
endforeach()

add_subdirectory(gpt2)
add_subdirectory(interop)
