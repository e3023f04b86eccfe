"""What each of the dispatcher's c10d operators means, as the fields of a call's record."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from . import definitions


class Operator(NamedTuple):
    name: int  # of the call
    data: str  # the argument whose element count all members agree on
    parts: tuple[str, ...] = ()  # the arguments that may make the call uneven


OPERATORS = {
    "allreduce_": Operator(definitions.ALL_REDUCE, "tensors"),
    "allreduce_coalesced_": Operator(definitions.ALL_REDUCE, "tensors"),
    "broadcast_": Operator(definitions.BROADCAST, "tensors"),
    "reduce_": Operator(definitions.REDUCE, "tensors"),
    "allgather_": Operator(definitions.ALL_GATHER, "input_tensors", ("output_tensors",)),
    "_allgather_base_": Operator(definitions.ALL_GATHER, "input_tensor"),
    "allgather_coalesced_": Operator(definitions.ALL_GATHER, "input_list"),
    "allgather_into_tensor_coalesced_": Operator(definitions.ALL_GATHER, "inputs"),
    "reduce_scatter_": Operator(definitions.REDUCE_SCATTER, "input_tensors"),
    "_reduce_scatter_base_": Operator(definitions.REDUCE_SCATTER, "input_tensor"),
    "reduce_scatter_tensor_coalesced_": Operator(definitions.REDUCE_SCATTER, "inputs"),
    "gather_": Operator(definitions.GATHER, "input_tensors"),
    "scatter_": Operator(definitions.SCATTER, "output_tensors"),
    "alltoall_": Operator(definitions.ALL_TO_ALL, "input_tensors", ("input_tensors",)),
    "alltoall_base_": Operator(
        definitions.ALL_TO_ALL, "input", ("output_split_sizes", "input_split_sizes")
    ),
    "barrier": Operator(definitions.BARRIER, "tensor"),
    "monitored_barrier_": Operator(definitions.MONITORED_BARRIER, "tensor"),
    "send": Operator(definitions.SEND, "tensors"),
    "recv_": Operator(definitions.SEND, "tensors"),
    "recv_any_source_": Operator(definitions.SEND, "tensors"),
}

DTYPE_NAMES = {
    "float32": "f32",
    "float64": "f64",
    "float16": "f16",
    "bfloat16": "bf16",
    "int8": "i8",
    "uint8": "u8",
    "int16": "i16",
    "uint16": "u16",
    "int32": "i32",
    "uint32": "u32",
    "int64": "i64",
    "uint64": "u64",
    "bool": "bool",
    "complex64": "c64",
    "complex128": "c128",
    "float8_e4m3fn": "f8_e4m3",
    "float8_e5m2": "f8_e5m2",
}
DTYPES = {
    getattr(torch, theirs, None): definitions.DTYPES.index(ours)
    for theirs, ours in DTYPE_NAMES.items()
}
OTHER_DTYPE = definitions.DTYPES.index("other")

# In the order of c10d's RedOpType. The last is PREMUL_SUM, which a member may pair with a sum.
OPS = [
    definitions.OPS.index(name)
    for name in ("sum", "avg", "prod", "min", "max", "band", "bor", "bxor", "sum")
]


def measure(data: Any) -> tuple[Any, int]:
    """The first tensor in a tensor or in nested lists, or None, and the count of all elements."""
    if type(data) is not list:
        return data, data.numel()
    if len(data) == 1:
        return measure(data[0])
    parts = [measure(each) for each in data]
    return parts[0][0] if parts else None, sum(count for _, count in parts)


def is_uneven(name: int, parts: list[Any]) -> bool:
    """Whether the members may pass different counts, given the arguments in Operator.parts."""
    if name == definitions.ALL_GATHER:
        return len({tensor.numel() for outputs in parts[0] for tensor in outputs}) > 1
    return any(parts)


def find_op_in(arguments: tuple[Any, ...]) -> int | None:
    """Older versions of PyTorch show the operation only in the arguments of a group's method."""
    for argument in arguments:
        op = getattr(argument, "reduceOp", argument)
        if isinstance(op, torch.distributed.ReduceOp) and not isinstance(op, torch.Tensor):
            return OPS[int(getattr(op, "op", op))]
    return None
