lockstep_add_layer(train
  USES reducer
  FOLDERS cli datasets logging state
  MORE_HEADERS state/saved_state.h state/stop.h
  LIBRARIES CLI11::CLI11 nlohmann_json::nlohmann_json)
