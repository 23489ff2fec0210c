# mypy: ignore-errors
# (Triton's kernels are a language of their own, whose annotations are not types.)
"""The steps between an encoder's matrix products, each as one trip through GPU memory.

A program holds one token. Blocks must be powers of two, so a row such as 1152 is held as a head of 1024 and a
tail of 128; one block of 2048 would compute as much again on nothing.
"""

import torch
import triton
import triton.language as tl

FP8 = torch.float8_e4m3fn
FP8_MAX = tl.constexpr(torch.finfo(FP8).max)
COLUMNS_A_WARP = 512

Tokens = tuple[torch.Tensor, torch.Tensor | None]  # The values and, if they are in FP8, each token's scale.


@triton.jit
def _columns(WIDTH: tl.constexpr, HEAD: tl.constexpr, TAIL: tl.constexpr):
    tail = HEAD + tl.arange(0, TAIL)
    return tl.arange(0, HEAD), tail, tail < WIDTH


@triton.jit
def _load(row, columns):
    return tl.load(row + columns[0]).to(tl.float32), tl.load(row + columns[1], columns[2], 0.0).to(tl.float32)


@triton.jit
def _store(row, columns, head, tail):
    tl.store(row + columns[0], head.to(row.dtype.element_ty))
    tl.store(row + columns[1], tail.to(row.dtype.element_ty), columns[2])


@triton.jit
def _store_scaled(row, scale_at, columns, head, tail):
    scale = tl.maximum(tl.maximum(tl.max(tl.abs(head)), tl.max(tl.abs(tail))), 1e-12) / FP8_MAX
    tl.store(scale_at, scale)
    _store(row, columns, head * (1 / scale), tail * (1 / scale))


@triton.jit
def _norm(x, addend, weight, bias, eps, out, scales, WIDTH: tl.constexpr, HEAD: tl.constexpr, TAIL: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    columns = _columns(WIDTH, HEAD, TAIL)
    head, tail = _load(x + token * WIDTH, columns)
    if addend is not None:
        more_head, more_tail = _load(addend + token * WIDTH, columns)
        head, tail = head + more_head, tail + more_tail
        _store(addend + token * WIDTH, columns, head, tail)
    mean = (tl.sum(head) + tl.sum(tail)) / WIDTH
    head, tail = head - mean, tl.where(columns[2], tail - mean, 0.0)
    gain = tl.rsqrt((tl.sum(head * head) + tl.sum(tail * tail)) / WIDTH + eps)
    weights, biases = _load(weight, columns), _load(bias, columns)
    head, tail = head * gain * weights[0] + biases[0], tail * gain * weights[1] + biases[1]
    if scales is not None:
        _store_scaled(out + token * WIDTH, scales + token, columns, head, tail)
    else:
        _store(out + token * WIDTH, columns, head, tail)


@triton.jit
def _tanh_gelu(x):
    # (1 + tanh(u)) / 2 is sigmoid(2u), where u = sqrt(2 / pi) * (x + 0.044715 x^3).
    return x * tl.sigmoid(x * (1.5957691216 + 0.0713548163 * x * x))


@triton.jit
def _gelu(x, out, scales, WIDTH: tl.constexpr, HEAD: tl.constexpr, TAIL: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    columns = _columns(WIDTH, HEAD, TAIL)
    head, tail = _load(x + token * WIDTH, columns)
    _store_scaled(out + token * WIDTH, scales + token, columns, _tanh_gelu(head), _tanh_gelu(tail))


def _launch(kernel: triton.JITFunction, tokens: torch.Tensor, *arguments: object, fp8: bool) -> Tokens:
    count, width = tokens.shape
    out = torch.empty_like(tokens, dtype=FP8 if fp8 else None)
    scales = tokens.new_empty((count, 1), dtype=torch.float32) if fp8 else None
    head = triton.next_power_of_2(width) // 2
    tail = triton.next_power_of_2(width - head)
    warps = max(1, min(8, head // COLUMNS_A_WARP))
    kernel[(count,)](tokens, *arguments, out, scales, width, head, tail, num_warps=warps)
    return out, scales


def layer_norm(tokens: torch.Tensor, norm: torch.nn.LayerNorm, fp8: bool, add_to: torch.Tensor | None = None) -> Tokens:
    """With `add_to`, the tokens are first added to it in place, and the sum is normalised."""
    return _launch(_norm, tokens, add_to, norm.weight, norm.bias, norm.eps, fp8=fp8)


def gelu_to_fp8(tokens: torch.Tensor) -> Tokens:
    return _launch(_gelu, tokens, fp8=True)
