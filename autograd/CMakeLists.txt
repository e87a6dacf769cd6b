lockstep_add_layer(autograd
  USES array
  HEADERS arguments.h autocast.h checkpoint.h factories.h function.h grad.h grad_mode.h gradcheck.h inspect.h
          ops.h scatter_gather.h tensor.h
  SOURCES aliasing.cpp anomaly.cpp autocast.cpp call_site.cpp checkpoint.cpp dot.cpp engine.cpp evaluate.cpp
          factories.cpp function.cpp grad.cpp grad_mode.cpp gradcheck.cpp leaf.cpp observers.cpp
          record.cpp scatter_gather.cpp tape.cpp task.cpp tensor.cpp
          ops/activations.cpp ops/arithmetic.cpp ops/attention.cpp ops/convolution.cpp ops/convolution_parts.cpp
          ops/images.cpp ops/in_place.cpp ops/indexing.cpp ops/joining.cpp ops/losses.cpp
          ops/matmul.cpp ops/normalization.cpp ops/pointwise.cpp ops/pooling.cpp ops/reductions.cpp
          ops/selection.cpp ops/softmax.cpp ops/support.cpp ops/unary.cpp ops/views.cpp
  LIBRARIES ${CMAKE_DL_LIBS})
