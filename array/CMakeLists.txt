lockstep_add_layer(array
  HEADERS array.h device.h dtype.h error.h memory.h random.h shape.h threads.h
  SOURCES device.cpp dtype.cpp process.cpp shape.cpp
  LIBRARIES lockstep_dnnl OpenMP::OpenMP_CXX)

# Loops with a square root or a branch vectorise only without errno and traps. No value changes.
target_compile_options(lockstep_array PRIVATE
  "$<$<COMPILE_LANGUAGE:CXX>:-fno-math-errno;-fno-trapping-math>")

add_subdirectory(files)
