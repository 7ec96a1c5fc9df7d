"""Launching a small update's many kernels as one CUDA graph."""

from collections.abc import Callable

import torch

WARM_UPS = 3


class Replay:
    """Calls `work`. On a GPU, its kernels are recorded once and then replayed.

    So `work` must keep its shapes, read and write the same tensors at every call, never wait for
    the host, and draw only from `generator`.
    """

    def __init__(
        self, work: Callable[[], None], device: torch.device, generator: torch.Generator
    ) -> None:
        self.work, self.device, self.generator, self.calls = work, device, generator, 0

    def __call__(self) -> None:
        if self.device.type != "cuda":
            return self.work()
        self.calls += 1
        with torch.cuda.device(self.device):
            if self.calls == 1:
                self.stream, self.graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
                self.graph.register_generator_state(self.generator)
            if self.calls <= WARM_UPS:
                self.stream.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(self.stream):
                    self.work()
                return torch.cuda.current_stream().wait_stream(self.stream)
            if self.calls == WARM_UPS + 1:
                # Other threads, such as NCCL's watchdog, may go on using the GPU meanwhile.
                mode = "thread_local"
                with torch.cuda.graph(self.graph, stream=self.stream, capture_error_mode=mode):
                    self.work()
            return self.graph.replay()
