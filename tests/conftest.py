import os

import torch
from hypothesis import settings

# Tests share the cores, and PyTorch's threads then slow each other badly.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

settings.register_profile("quick", max_examples=20, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
