lockstep_add_layer(nn
  USES autograd
  HEADERS buffer_sync.h clip.h init.h layers.h module.h optimizer.h schedule.h
  SOURCES clip.cpp fused_optimizers.cpp init.cpp layers.cpp module.cpp module_access.cpp
          optimizer.cpp optimizer_state.cpp saved_names.cpp schedule.cpp)
