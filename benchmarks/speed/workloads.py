"""The tensors that the benchmarks run on: shapes of real models, from formulas, and kinds of data."""

import math

import torch


def transformer(blocks, width):
    norm = [(width,), (width,)]
    attention = [(width, 3 * width), (3 * width,), (width, width), (width,)]
    mlp = [(width, 4 * width), (4 * width,), (4 * width, width), (width,)]
    return (norm + attention + norm + mlp) * blocks + norm


def convolution(outputs, inputs, size):
    """A convolution's weight, then its BatchNorm's weight and bias."""
    return [(outputs, inputs, size, size), (outputs,), (outputs,)]


def resnet50():
    shapes, inputs = convolution(64, 3, 7), 64
    for width, blocks in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        for block in range(blocks):
            shapes += convolution(width, inputs, 1) + convolution(width, width, 3)
            shapes += convolution(4 * width, width, 1)
            if block == 0:
                shapes += convolution(4 * width, inputs, 1)
            inputs = 4 * width
    return [*shapes, (1000, inputs), (1000,)]


def mobilenet_v2():
    shapes, inputs = convolution(32, 3, 3) + convolution(32, 1, 3) + convolution(16, 32, 1), 16
    for width, blocks in [(24, 2), (32, 3), (64, 4), (96, 3), (160, 3), (320, 1)]:
        for _ in range(blocks):
            hidden = 6 * inputs
            shapes += (
                convolution(hidden, inputs, 1) + convolution(hidden, 1, 3) + convolution(width, hidden, 1)
            )
            inputs = width
    return [*shapes, *convolution(1280, inputs, 1), (1000, 1280), (1000,)]


def llama(blocks, width, hidden, key_width):
    attention = [(width, width), (key_width, width), (key_width, width), (width, width)]
    return [*attention, (hidden, width), (hidden, width), (width, hidden), (width,), (width,)] * blocks


SHAPES = {
    "gpt2": [(50257, 768), (1024, 768), *transformer(12, 768)],
    "resnet50": resnet50(),
    "lora": [(16, 4096), (4096, 16)] * 4 * 32,  # rank 16 on four projections of 32 blocks
    "tiny": [(16 + index % 8 * 16,) for index in range(2000)],
    **{f"1e{power}": [(10**power,)] for power in range(3, 10)},
    # These are for the wide suite only: do not tune the kernels on them.
    "vit": [
        (1, 1, 768),
        (768, 3, 16, 16),
        (768,),
        (1, 197, 768),
        *transformer(12, 768),
        (1000, 768),
        (1000,),
    ],
    "mobilenet": mobilenet_v2(),
    "llama": llama(2, 2048, 8192, 512),
    "mlp": [(256, 784), (256,), (10, 256), (10,)],
    "four": [(16, 16), (16,), (4, 16), (4,)],
    "tiny1500": [(8, 4), (8,)] * 750,
    "ragged": [(2 * index + 1, 97) for index in range(500)],
    "tiny*10": [(16 + index % 8 * 16,) for index in range(20_000)],
    "matrix": [(10_000, 10_000)],
    "images": [(128, 256, 56, 56)],
}


def with_nan(share):
    def spoil(tensor):
        count = round(share * tensor.numel())
        tensor.view(-1)[torch.randint(tensor.numel(), (count,), device=tensor.device)] = math.nan
        return tensor

    return spoil


# Each turns a dense tensor of healthy values into the input of a row.
VARIANTS = {
    "": lambda tensor: tensor,
    "zeros": torch.zeros_like,
    "near-1e-25": lambda tensor: tensor * 1e-23,
    "some-nan": with_nan(0.001),
    "all-nan": lambda tensor: tensor.fill_(math.nan),
    "all-inf": lambda tensor: tensor.fill_(math.inf),
    "channels-last": lambda tensor: tensor.contiguous(memory_format=torch.channels_last),
    "transposed": lambda tensor: tensor.T,
    "columns": lambda tensor: tensor[:, : tensor.shape[1] // 2],
    "columns some-nan": lambda tensor: VARIANTS["columns"](VARIANTS["some-nan"](tensor)),
    "short-rows": lambda tensor: tensor.view(-1, 16)[:, :8],
    "every-other": lambda tensor: tensor[::2],
    "unaligned": lambda tensor: tensor[1:],
}


def tensors(workload, dtype=torch.float32, device="cpu", variant=""):
    """Seeded values of a gradient's usual size, each tensor in its own allocation."""
    torch.manual_seed(0)
    drawn = dtype if dtype.itemsize >= 4 else torch.float32
    deviation = 1.0 if dtype.itemsize == 1 else 0.01  # float8 would round most of 0.01 to subnormals
    return [
        VARIANTS[variant](torch.empty(shape, dtype=drawn, device=device).normal_(0, deviation).to(dtype))
        for shape in SHAPES[workload]
    ]


def parameters(gradients):
    """Parameters of zeros that have these gradients."""
    made = [torch.nn.Parameter(torch.zeros_like(gradient)) for gradient in gradients]
    for parameter, gradient in zip(made, gradients, strict=True):
        parameter.grad = gradient
    return made


def exact_norm(values):
    """The norm of the finite values in float64, a piece at a time: the answer that all are held to."""
    squares = 0.0
    for tensor in values:
        for piece in (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1).split(2**22):
            squares = squares + piece.double().nan_to_num(0, 0, 0).square().sum()
    return math.sqrt(squares)
