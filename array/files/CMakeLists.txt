target_sources(lockstep_array PRIVATE
  atomic_file.cpp elements.cpp file.cpp idx.cpp mapped_array.cpp npy.cpp npy_header.cpp
  safetensors.cpp safetensors_header.cpp)
target_link_libraries(lockstep_array PRIVATE nlohmann_json::nlohmann_json ZLIB::ZLIB)
install(FILES idx.h npy.h safetensors.h DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/lockstep/array/files)
