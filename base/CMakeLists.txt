lockstep_add_layer(base
  HEADERS error.h
  LIBRARIES ${CMAKE_DL_LIBS} ZLIB::ZLIB)
