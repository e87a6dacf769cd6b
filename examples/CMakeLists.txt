foreach(example hello mlp cnn gpt pinn tutorial
                autograd/checkpoint autograd/function autograd/graph autograd/reentrant)
  string(REPLACE / _ target ${example})
  add_executable(${target} ${example}.cpp)
  target_link_libraries(${target} PRIVATE lockstep::lockstep)
endforeach()

# The rest spend their time in the library, so optimising them further would only slow the build.
add_compile_options(-O1)

foreach(example lstm meshnet resnet fields/fno fields/unet)
  cmake_path(GET example FILENAME target)
  add_executable(${target} ${example}.cpp)
  target_link_libraries(${target} PRIVATE lockstep::lockstep)
endforeach()

add_library(hub STATIC hub/config_file.cpp hub/folder.cpp)
target_include_directories(hub INTERFACE .)
target_link_libraries(hub PUBLIC lockstep::lockstep fmt::fmt nlohmann_json::nlohmann_json)
lockstep_compile_by_folder(hub)
foreach(model gpt2 llama)
  add_executable(${model} ${model}/config.cpp ${model}/main.cpp)
  target_link_libraries(${model} PRIVATE hub)
  lockstep_compile_by_folder(${model})
endforeach()

add_subdirectory(interop)
