"""Running the commands in this process."""

import sys
from importlib import import_module

import pytest


def command(name, *words):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [name, *map(str, words)])
        patch.setattr(sys, "path", list(sys.path))
        patch.setenv("HYDRA_FULL_ERROR", "0")
        import_module(f"safari_torch.cli.{name}").main()
