"""What the tests of torch.compile share. Inductor is slow to compile, so most put eager PyTorch under it."""

import fusemm.torch  # noqa: F401  It registers the back end.
import torch
from layers import assert_close
from spellings import BF16, E4M3
from torch.utils._pytree import tree_leaves

# The command line's, for the relative error in norm. Eager PyTorch rounds more often than fusemm.
TOLERANCE = {torch.float32: 0.01, BF16: 0.02, E4M3: 0.04}


def compiled(model, *, dynamic=None, **options):
    options = {"fallback": "eager", **options}
    return torch.compile(model, backend="fusemm", fullgraph=True, dynamic=dynamic, options=options)


def placed(spelling, tokens, device):
    layer, inputs = spelling(tokens)
    return layer.to(device), [x.to(device) for x in inputs]


def assert_near(got, expected):
    for ours, theirs in zip(tree_leaves(got), tree_leaves(expected), strict=True):
        assert ours.dtype == theirs.dtype
        assert_close(ours, theirs, TOLERANCE[ours.dtype])
