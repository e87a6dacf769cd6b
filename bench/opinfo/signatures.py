"""Which of PyTorch's ops, layers and options Lockstep has, and the names of their parameters."""

import torch
from torch import bfloat16, float16, float32, float64, int32, int64, uint8

DTYPES = (torch.bool, uint8, int32, int64, float16, bfloat16, float32, float64)

UNARY = """abs sign floor ceil sqrt rsqrt exp expm1 log log1p sin cos tan atan erf tanh sigmoid neg
    isnan isfinite logical_not erfc trunc frac square reciprocal exp2 log2 log10 asin acos sinh cosh
    asinh acosh atanh isinf logsigmoid softsign"""
BINARY = """mul div true_divide eq ne lt le gt ge maximum minimum logical_and logical_or logical_xor
    remainder fmod floor_divide atan2 hypot logaddexp xlogy equal"""
WITH_NUMBERS = "add sub mul div pow eq lt ge add_ mul_ fill_"
REDUCING = "sum mean amax amin argmax argmin logsumexp prod all any nansum nanmean max min"
CASTS = {"bool": "bool", "byte": "uint8", "int": "int32", "long": "int64", "half": "float16"}
CASTS |= {"bfloat16": "bfloat16", "float": "float32", "double": "float64"}
CONVOLVING = "input weight bias=None stride=1 padding=0"
OLD_REDUCTION = "!size_average=None !reduce=None reduction='mean'"
POOLING = "input kernel_size stride=None padding=0"


def in_any_dims(*stems: str) -> str:
    return " ".join(f"{stem}{dims}d" for stem in stems for dims in (1, 2, 3))


# PyTorch's parameters. Lockstep lacks those with a "!", so they must keep their default.
SIGNATURES = {
    f"{UNARY} clone contiguous detach trace t zero_": "input",
    "nonzero": "input !as_tuple=False",
    f"{BINARY} matmul mm bmm mv dot outer mul_ div_ copy_": "input other",
    "view_as reshape_as expand_as": "input other",
    "add sub sub_": "input other !alpha=1",
    "rsub __rsub__ __rdiv__ __radd__ __rmul__": "other input !alpha=1",
    "add_": "input other alpha=1",
    "zeros_like ones_like": "input",
    "round": "input !decimals=0",
    "relu silu selu relu6 hardsigmoid hardswish mish": "input !inplace=False",
    "elu celu": "input alpha=1 !inplace=False",
    "hardtanh": "input min_val=-1 max_val=1 !inplace=False",
    "glu": "input dim=-1",
    "prelu": "input weight",
    "clamp_min": "input min",
    "clamp_max": "input max",
    "isclose allclose": "input other rtol=1e-5 atol=1e-8 equal_nan=False",
    "nan_to_num": "input nan=None posinf=None neginf=None",
    "linalg_cross": "input other dim=-1",
    "cdist": "input other p=2 compute_mode=None",
    "einsum": "equation *operands",
    "norm": "input p=2 dim=None keepdim=False",
    "linalg_vector_norm": "input p=2 dim=None keepdim=False",
    "count_nonzero": "input dim=None",
    "cumsum cumprod": "input dim",
    "diff": "input !n=1 dim=-1",
    "sort argsort": "input dim=-1 descending=False stable=False",
    "topk": "input k dim=-1 largest=True !sorted=True",
    "kthvalue": "input k dim=-1 keepdim=False",
    "median": "input dim=None keepdim=False",
    "searchsorted": "sorted_sequence input !out_int32=False right=False",
    "fourier": "kind input size dim norm",
    "fftshift ifftshift": "input dim=None",
    "chunk": "input chunks dim=0",
    "unbind": "input dim=0",
    "narrow": "input dim start length",
    "unflatten": "input dim sizes",
    "movedim": "input dim destination",
    "diagonal": "input offset=0 dim1=0 dim2=1",
    "diag tril triu": "input diagonal=0",
    "diag_embed": "input offset=0 !dim1=-2 !dim2=-1",
    "flip tile": "input *dims",
    "roll": "input shifts dims=()",
    "repeat": "input *repeats",
    "repeat_interleave": "input repeats dim=None",
    "unfold": "input dim size step",
    "broadcast_tensors": "*tensors",
    "meshgrid": "*tensors !indexing='ij'",
    "index_copy": "input dim index source",
    "index_fill": "input dim index value",
    "index_put": "input indices values accumulate=False",
    "masked_select": "input mask",
    "masked_scatter": "input mask source",
    "scatter scatter_add scatter_add_": "input dim index src",
    "scatter_reduce": "input dim index src reduce include_self=True",
    "__getitem__": "input *subscripts",
    "one_hot": "input num_classes=-1",
    "bincount": "input !weights=None minlength=0",
    "leaky_relu": "input negative_slope=0.01 !inplace=False",
    "gelu": "input approximate='none'",
    "softplus": "input !beta=1 !threshold=20",
    "pow": "input exponent",
    "lerp lerp_": "input end weight",
    "clamp clamp_": "input min=None max=None",
    "fill_": "input value",
    "where": "condition input other",
    "masked_fill masked_fill_": "input mask value",
    REDUCING: "input dim=None keepdim=False",
    "var std": "input dim=None unbiased=True keepdim=False correction=None",
    "softmax log_softmax": "input dim _stacklevel=3",
    "squeeze": "input dim=None",
    "unsqueeze": "input dim",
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
    "pad": "input pad mode='constant' value=None",
    "constant_pad_nd": "input pad value=0",
    "take_along_dim": "input index dim",
    "gather index_select": "input dim index",
    "index_add": "input dim index source !alpha=1",
    "embedding": "index weight padding_idx=None !max_norm=None !norm_type=2"
    " !scale_grad_by_freq=False !sparse=False",
    "linear": "input weight bias=None",
    "conv1d conv2d conv3d": f"{CONVOLVING} dilation=1 groups=1",
    in_any_dims("conv_transpose"): f"{CONVOLVING} output_padding=0 groups=1 dilation=1",
    in_any_dims("max_pool"): f"{POOLING} dilation=1 ceil_mode=False !return_indices=False",
    in_any_dims(
        "avg_pool"
    ): f"{POOLING} ceil_mode=False count_include_pad=True !divisor_override=None",
    in_any_dims(
        "adaptive_max_pool", "adaptive_avg_pool"
    ): "input output_size !return_indices=False",
    "interpolate": "input size=None scale_factor=None mode='nearest' align_corners=None"
    " recompute_scale_factor=None antialias=False",
    "grid_sample": "input grid mode='bilinear' padding_mode='zeros' align_corners=None",
    "pixel_shuffle pixel_unshuffle": "input factor",
    "instance_norm": "input !running_mean=None !running_var=None weight=None bias=None"
    " !use_input_stats=True momentum=0.1 eps=1e-5",
    "normalize": "input p=2 dim=1 eps=1e-12",
    "cosine_similarity": "input other dim=1 eps=1e-8",
    "batch_norm": "input running_mean running_var weight=None bias=None training=False"
    " momentum=0.1 eps=1e-5",
    "layer_norm": "input normalized_shape weight=None bias=None eps=1e-5",
    "rms_norm": "input normalized_shape weight=None eps=None",
    "group_norm": "input num_groups weight=None bias=None eps=1e-5",
    "scaled_dot_product_attention": "query key value attn_mask=None !dropout_p=0 is_causal=False"
    " scale=None enable_gqa=False",
    "cross_entropy": "input target weight=None !size_average=None ignore_index=-100 !reduce=None"
    " reduction='mean' label_smoothing=0",
    "nll_loss": "input target weight=None !size_average=None ignore_index=-100 !reduce=None"
    " reduction='mean'",
    "mse_loss l1_loss": "input target reduction='mean'",
    "huber_loss": "input target reduction='mean' delta=1",
    "smooth_l1_loss": f"input target {OLD_REDUCTION} beta=1",
    "kl_div": f"input target {OLD_REDUCTION} log_target=False",
    "binary_cross_entropy": f"input target weight=None {OLD_REDUCTION}",
    "binary_cross_entropy_with_logits": f"input target weight=None {OLD_REDUCTION} pos_weight=None",
    "zeros ones": "*size dtype='float32'",
    "full": "size fill_value dtype",
    "full_like": "input fill_value",
    "eye": "n m=None dtype='float32'",
    "arange": "start end=None step=1 dtype=None",
    "linspace logspace": "start end steps dtype='float32'",
    "gradients": "input leaves",
    "layer": "module state input more",
    "optimize": "kind options input gradients max_norm",
}
PARAMETERS = {name: text.split() for names, text in SIGNATURES.items() for name in names.split()}
# Spelled otherwise, as docs/pytorch.md or ops.h says.
RENAMED = {"__rsub__": "sub", "__rdiv__": "div"}
RENAMED |= {"__radd__": "add", "__rmul__": "mul"} | dict.fromkeys(CASTS, "to")
RENAMED |= {"linalg_vector_norm": "norm"}
# What PyTorch calls a function, or a keyword, in another place.
ALIASES = {"log_sigmoid": "logsigmoid", "fft_fftshift": "fftshift", "fft_ifftshift": "ifftshift"}
ALIASES |= {"ord": "p", "upscale_factor": "factor", "downscale_factor": "factor"}
FOURIER = [
    f"{way}{real}fft{dims}" for way in ("", "i") for real in ("", "r") for dims in ("", "2", "n")
]
# Absent, and counted so. Their samples serve another op.
BORROWED = dict.fromkeys(("mm", "mv"), "matmul")
BORROWED |= {"rsub": "sub", "true_divide": "div", "constant_pad_nd": "pad"}
# Present, but with no tensor to compare.
UNCOMPARED = {"randn", "randint", "dropout", "item", "rand_like", "randn_like", "bernoulli"}
UNCOMPARED |= {"multinomial", "dropout2d", "dropout3d"}
LAYERS = """Linear Embedding LayerNorm RMSNorm GroupNorm ReLU LeakyReLU GELU SiLU Tanh Sigmoid
    ELU LSTM GRU """ + in_any_dims(
    "Conv", "ConvTranspose", "BatchNorm", "InstanceNorm", "MaxPool", "AvgPool", "AdaptiveAvgPool"
)
# Absent as layers. Their samples serve the function that they call.
BORROWED_LAYERS = """CrossEntropyLoss MSELoss L1Loss BCEWithLogitsLoss Softmax LogSoftmax Softplus
    AdaptiveMaxPool2d ConstantPad2d ZeroPad2d NLLLoss HuberLoss SmoothL1Loss KLDivLoss BCELoss
    """ + in_any_dims("ReflectionPad", "ReplicationPad", "CircularPad")
# Options of layers and optimizers that Lockstep lacks.
FIXED = {"divisor_override": None, "return_indices": False, "proj_size": 0}
FIXED |= {"max_norm": None, "amsgrad": False, "maximize": False}
FIXED |= {"dampening": 0, "sparse": False, "inplace": False}
