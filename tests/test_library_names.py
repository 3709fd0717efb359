"""Names and messages that other libraries do not promise. These tests fail when one changes."""

import subprocess
import sys
from pathlib import Path

import open_clip
import pytest
import torch
import zoo
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import bicam
from bicam.errors import is_out_of_memory
from bicam.models.towers import towers_of


def distributed(module):
    """Not initialised, as that takes a process group. `module` is its documented attribute."""
    wrapper = DistributedDataParallel.__new__(DistributedDataParallel)
    nn.Module.__init__(wrapper)
    wrapper.module = module
    return wrapper


@pytest.mark.parametrize("wrap", [distributed, nn.DataParallel, torch.compile])
def test_torchs_wrappers_are_taken_off(wrap):
    module = zoo.timm_vit()
    assert bicam.load(wrap(module)).module is module


@pytest.mark.parametrize("kind", [open_clip.CLIP, open_clip.CustomTextCLIP])
def test_open_clips_models_have_towers(kind):
    vision = {"image_size": 16, "layers": 1, "width": 8, "head_width": 4, "patch_size": 8}
    text = {"context_length": 12, "width": 8, "heads": 2, "layers": 1}
    towers = towers_of(kind(6, vision, text).eval())
    assert towers.embed_images(torch.zeros(1, 3, 16, 16)).shape == (1, 6)
    assert towers.embed_tokens(**towers.tokenize(["a cat"])).shape == (1, 6)


def test_torchs_error_for_too_little_memory_on_the_cpu():
    with pytest.raises((RuntimeError, MemoryError)) as raised:
        torch.empty(2**62, dtype=torch.uint8)  # More than any machine can address.
    assert is_out_of_memory(raised.value)
    assert not is_out_of_memory(RuntimeError("shapes do not match"))


def test_a_plain_model_is_explained_without_loading_torchs_compiler():
    script = (
        "import sys, torch, bare, bicam\n"
        "bicam.explain(bare.BareViT(4, 3), torch.rand(1, 3, 16, 16))\n"
        "assert 'torch._dynamo' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parent, check=True)
