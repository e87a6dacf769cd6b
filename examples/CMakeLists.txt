foreach(example hello mlp cnn gpt pinn tutorial
                autograd/checkpoint autograd/function autograd/graph autograd/reentrant)
  string(REPLACE / _ target ${example})
  add_executable(${target} ${example}.cpp)
  target_link_libraries(${target} PRIVATE lockstep::lockstep)
endforeach()

add_subdirectory(gpt2 gpt2_build)  # The program has the folder's name.
add_subdirectory(interop)
