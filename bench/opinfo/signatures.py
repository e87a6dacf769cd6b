"""Which of PyTorch's ops, layers and options Lockstep has, and the names of their parameters."""

import torch
from torch import bfloat16, float16, float32, float64, int32, int64, uint8

DTYPES = (torch.bool, uint8, int32, int64, float16, bfloat16, float32, float64)

UNARY = """abs sign floor ceil sqrt rsqrt exp expm1 log log1p sin cos tan atan erf tanh sigmoid neg
    isnan isfinite logical_not"""
BINARY = "mul div true_divide eq ne lt le gt ge maximum minimum logical_and logical_or"
WITH_NUMBERS = "add sub mul div pow eq lt ge add_ mul_ fill_"
REDUCING = "sum mean amax amin argmax argmin logsumexp"
CASTS = {"bool": "bool", "byte": "uint8", "int": "int32", "long": "int64", "half": "float16"}
CASTS |= {"bfloat16": "bfloat16", "float": "float32", "double": "float64"}
CONVOLVING = "input weight bias=None stride=1 padding=0"
POOLING = "input kernel_size stride=None padding=0"

# PyTorch's parameters. Lockstep lacks those with a "!", so they must keep their default.
SIGNATURES = {
    f"{UNARY} clone contiguous detach max min": "input",
    f"{BINARY} matmul mm bmm mv dot mul_ copy_": "input other",
    "add sub": "input other !alpha=1",
    "rsub __rsub__ __rdiv__ __radd__ __rmul__": "other input !alpha=1",
    "add_": "input other alpha=1",
    "zeros_like ones_like": "input",
    "round": "input !decimals=0",
    "relu silu": "input !inplace=False",
    "leaky_relu": "input negative_slope=0.01 !inplace=False",
    "gelu": "input approximate='none'",
    "softplus": "input !beta=1 !threshold=20",
    "pow": "input exponent",
    "lerp lerp_": "input end weight",
    "clamp clamp_": "input min=None max=None",
    "fill_": "input value",
    "where": "condition input other",
    "masked_fill": "input mask value",
    REDUCING: "input dim=None keepdim=False",
    "var": "input dim=None unbiased=True keepdim=False correction=None",
    "softmax log_softmax": "input dim _stacklevel=3",
    "squeeze unsqueeze": "input dim",
    "to": "input dtype",
    **{cast: f"input dtype='{dtype}'" for cast, dtype in CASTS.items()},
    "reshape view": "input *shape",
    "expand": "input *size",
    "permute": "input *dims",
    "transpose": "input dim dim1",
    "flatten": "input start_dim=0 end_dim=-1",
    "select": "input dim index",
    "slice": f"input dim=0 start=0 end={2**63 - 1} step=1",
    "split": "input split_size dim=0",
    "split_with_sizes": "input split_sizes dim=0",
    "cat stack": "tensors dim=0",
    "pad": "input pad !mode='constant' value=None",
    "constant_pad_nd": "input pad value=0",
    "take_along_dim": "input index dim",
    "gather index_select": "input dim index",
    "index_add": "input dim index source !alpha=1",
    "embedding": "index weight !padding_idx=None !max_norm=None !norm_type=2"
    " !scale_grad_by_freq=False !sparse=False",
    "linear": "input weight bias=None",
    "conv1d conv2d": f"{CONVOLVING} dilation=1 groups=1",
    "conv_transpose2d": f"{CONVOLVING} output_padding=0 groups=1 dilation=1",
    "max_pool2d": f"{POOLING} dilation=1 !ceil_mode=False !return_indices=False",
    "avg_pool2d": f"{POOLING} !ceil_mode=False count_include_pad=True !divisor_override=None",
    "adaptive_max_pool2d adaptive_avg_pool2d": "input output_size !return_indices=False",
    "batch_norm": "input running_mean running_var weight=None bias=None training=False"
    " momentum=0.1 eps=1e-5",
    "layer_norm": "input normalized_shape weight=None bias=None eps=1e-5",
    "rms_norm": "input normalized_shape weight=None eps=None",
    "group_norm": "input num_groups weight=None bias=None eps=1e-5",
    "scaled_dot_product_attention": "query key value attn_mask=None !dropout_p=0 is_causal=False"
    " scale=None !enable_gqa=False",
    "cross_entropy": "input target !weight=None !size_average=None ignore_index=-100 !reduce=None"
    " reduction='mean' label_smoothing=0",
    "mse_loss l1_loss binary_cross_entropy_with_logits": "input target reduction='mean'",
    "zeros ones": "*size dtype='float32'",
    "full": "size fill_value dtype",
    "arange": "end !dtype='int64'",
    "linspace": "start end steps dtype='float32'",
    "gradients": "input leaves",
    "layer": "module state input",
    "optimize": "kind options input gradients max_norm",
}
PARAMETERS = {name: text.split() for names, text in SIGNATURES.items() for name in names.split()}
# Spelled otherwise, as docs/pytorch.md or ops.h says.
RENAMED = {"__rsub__": "sub", "__rdiv__": "div"}
RENAMED |= {"__radd__": "add", "__rmul__": "mul"} | dict.fromkeys(CASTS, "to")
# Absent, and counted so. Their samples serve another op.
BORROWED = dict.fromkeys(("mm", "bmm", "mv", "dot"), "matmul")
BORROWED |= {"rsub": "sub", "true_divide": "div", "constant_pad_nd": "pad"}
# Present, but with no tensor to compare.
UNCOMPARED = {"randn", "randint", "dropout", "item"}
LAYERS = """Linear Embedding Conv1d Conv2d ConvTranspose2d BatchNorm1d BatchNorm2d LayerNorm RMSNorm
    GroupNorm MaxPool2d AvgPool2d AdaptiveAvgPool2d ReLU LeakyReLU GELU SiLU Tanh Sigmoid"""
# Absent as layers. Their samples serve the function that they call.
BORROWED_LAYERS = """CrossEntropyLoss MSELoss L1Loss BCEWithLogitsLoss Softmax LogSoftmax Softplus
    AdaptiveMaxPool2d ConstantPad2d ZeroPad2d"""
# Options of layers and optimizers that Lockstep lacks.
FIXED = {"padding_mode": "zeros", "affine": True, "elementwise_affine": True, "ceil_mode": False}
FIXED |= {"track_running_stats": True, "divisor_override": None, "return_indices": False}
FIXED |= {"padding_idx": None, "max_norm": None, "amsgrad": False, "maximize": False}
FIXED |= {"dampening": 0, "sparse": False, "inplace": False}
