lockstep_add_layer(nn
  USES autograd)
