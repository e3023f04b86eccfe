"""Checks a safetensors file against its names, and writes its own. Usage: OURS THEIRS DTYPES"""

import json
import sys
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

made = {"scalar": torch.tensor(2.5), "empty": torch.empty(2, 0)}
for name in sys.argv[3:]:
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
names = sorted(made)
shards = {"first.safetensors": names[:5], "second.safetensors": names[5:]}
for shard, own in shards.items():
    save_file({name: made[name] for name in own}, Path(sys.argv[2]).with_name(shard))
weight_map = {name: shard for shard, own in shards.items() for name in own}
Path(sys.argv[2] + ".index.json").write_text(json.dumps({"weight_map": weight_map}))
