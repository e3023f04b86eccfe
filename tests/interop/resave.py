"""Reads a safetensors file, checks it against its names, and writes its own. Usage: OURS THEIRS"""

import sys

import torch
from safetensors import safe_open
from safetensors.torch import save_file

made = {"scalar": torch.tensor(2.5), "empty": torch.empty(2, 0)}
for name in "float32 float64 float16 bfloat16 int8 uint8 int32 uint32 int64 uint64".split():
    made[name] = torch.arange(15).reshape(3, 5).to(getattr(torch, name))
with safe_open(sys.argv[1], "pt") as ours:
    assert sorted(ours.keys()) == sorted(made) and ours.metadata() == {"by": "distrun ü"}
    for name, tensor in made.items():
        read = ours.get_tensor(name)
        assert (read.dtype, read.shape, read.tolist()) == (
            tensor.dtype,
            tensor.shape,
            tensor.tolist(),
        )
save_file(made, sys.argv[2], {"by": "Python ü"})
