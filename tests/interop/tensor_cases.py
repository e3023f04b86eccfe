"""Prints random cases of tensor methods with PyTorch's results, as JSON. Usage: SEED"""

import json
import math
import random
import sys

import torch

random.seed(int(sys.argv[1]))
torch.manual_seed(int(sys.argv[1]))
REALS = ["float64", "float32", "float16", "bfloat16"]
INTEGERS = ["int8", "uint8", "int16", "int32", "int64"]
EIGHT_BITS = ["float8_e4m3fn", "float8_e5m2"]


def pack(value):
    if isinstance(value, torch.Tensor):
        data = bytes(value.contiguous().flatten().view(torch.uint8).tolist())
        return {"dtype": str(value.dtype), "shape": list(value.shape), "hex": data.hex()}
    return value


def list_cases(a, b, dim):
    """Each is Lua code on the tensors a and b, and its result. Dimensions count from 1 there."""
    at, wide = dim + 1, torch.float64 if a.is_floating_point() else torch.int64
    yield "a:sub(b)", a - b
    yield "a:add(b, {alpha = 4})", torch.add(a, b, alpha=4)
    yield "a:abs()", a.abs()
    yield "a:dot(b)", a.flatten().to(wide).dot(b.flatten().to(wide)).item()
    yield "a:norm()", a.double().norm().item()
    yield "a:mean()", a.double().mean().item()
    yield "a:argmin()", a.argmin().item() + 1
    yield "a:argmax()", a.argmax().item() + 1
    yield "(a:sort())", a.sort().values
    order = a.sort(dim=dim, descending=True, stable=True).indices + 1
    yield f"select(2, a:sort {{dim = {at}, descending = true}})", order
    yield f"a:sum {{dim = {at}}}", a.sum(dim)
    yield f"a:min {{dim = {at}}}", a.amin(dim)
    yield f"a:max {{dim = {at}}}", a.amax(dim)
    yield f"a:select({at}, 2)", a.select(dim, 1)
    assigned = a.clone()
    assigned.narrow(dim, 0, 2).copy_(b.narrow(dim, 1, 2))
    yield f"a:assign({at}, 1, b:narrow({at}, 2, 2))", assigned
    yield "a:to('bool')", a.bool()
    yield "a:to('bool'):add(b:to('bool'))", a.bool() + b.bool()
    if a.is_floating_point():
        yield "a:div(b:abs():add(1))", a / (b.abs() + 1)
        yield "a:abs():sqrt()", a.abs().sqrt()
        yield f"a:mean {{dim = {at}}}", a.mean(dim)


cases = []
for name in (REALS + INTEGERS) * 4:
    shape = [random.randint(3, 9) for _ in range(random.randint(1, 3))]
    a, b = (torch.randint(-200, 200, shape) for _ in "ab")
    a, b = ((t / 8 if name in REALS else t).to(getattr(torch, name)) for t in (a, b))
    for code, result in list_cases(a, b, random.randrange(len(shape))):
        cases.append({"code": code, "a": pack(a), "b": pack(b), "result": pack(result)})
for name in EIGHT_BITS:
    dtype = getattr(torch, name)
    every = torch.arange(256, dtype=torch.uint8).view(dtype)
    edges = torch.tensor([448, 464, 480, 57344, 61440, 1e30, math.inf, -math.inf])
    spread = torch.cat([torch.randn(4000) * 2 ** torch.randint(-18, 16, [4000]).float(), edges])
    for source, target in (spread, dtype), (every[every.float().isfinite()], torch.float32):
        code, result = f"a:to('{target}'):bytes()", pack(source.to(target))
        cases.append({"code": code, "a": pack(source), "b": pack(source), "result": result})
json.dump(cases, sys.stdout)
