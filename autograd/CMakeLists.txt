lockstep_add_layer(autograd
  USES array
  FOLDERS debug engine ops
  LIBRARIES ${CMAKE_DL_LIBS})
