"""The processes that share one fit."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed


@dataclass(frozen=True)
class Pool:
    """All of them make the same calls in the same order. By default there is only this one."""

    rank: int = 0
    size: int = 1

    def total(self, values: Tensor) -> Tensor:
        """The sum over the processes, in place."""
        if self.size > 1:
            distributed.all_reduce(values)
        return values

    def average(self, tensors: list[Tensor]) -> None:
        """Replace each tensor by its mean over the processes, in one exchange."""
        if self.size > 1:
            means = self.total(torch.cat([tensor.flatten() for tensor in tensors])) / self.size
            for tensor, mean in zip(
                tensors, means.split([t.numel() for t in tensors]), strict=True
            ):
                tensor.copy_(mean.view_as(tensor))

    def first(self, value: Any) -> Any:
        """The first process's `value`."""
        box = [value]
        if self.size > 1:
            distributed.broadcast_object_list(box)
        return box[0]


ALONE = Pool()


@contextmanager
def joined(device: torch.device) -> Iterator[Pool]:
    """The pool that torchrun started, if it did."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield ALONE
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield Pool(distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()
