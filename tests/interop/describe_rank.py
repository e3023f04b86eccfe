"""Prints what a launcher has given this rank, as one line of JSON, and a line on each stream."""

import json
import os
import sys

PREFIXES = (
    "RANK",
    "LOCAL_",
    "GROUP_",
    "ROLE_",
    "WORLD_",
    "MASTER_",
    "TORCH",
    "OMP_",
    "CUDA_",
    "NCCL_",
)
variables = {name: value for name, value in os.environ.items() if name.startswith(PREFIXES)}
rank, attempt = variables["RANK"], variables["TORCHELASTIC_RESTART_COUNT"]
if "fail-once" in sys.argv and attempt == "0":
    sys.exit(1)
os.write(1, f"said out {rank}, a\n".encode())
os.write(2, f"said err {rank}, a\n".encode())
with open(f"{os.environ['FOLDER']}/rank-{rank}.json", "w") as file:
    json.dump({"arguments": sys.argv[1:], "variables": variables}, file)
