lockstep_add_layer(autograd
  USES array
  FOLDERS engine ops
  LIBRARIES ${CMAKE_DL_LIBS})
