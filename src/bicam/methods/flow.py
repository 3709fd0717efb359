"""Attention flow (Abnar and Zuidema, ACL 2020).

The edge from token i of layer l to token j below has capacity `(mean_h A + I)[i, j] / 2`. A
patch's value is the maximum flow to it from the class token at the top.
"""

import numpy as np
import torch
from torch import Tensor

from bicam.errors import BicamError
from bicam.methods._method import CLASS_TOKEN, Method, always
from bicam.tracing import PassOptions, Tracer

MAX_PATCHES = 576
_UNIT = 2**28  # SciPy's solver takes 32-bit integers, and no flow exceeds 1.


def maximum_flows(capacities: np.ndarray, source: slice, patches: list[int]) -> np.ndarray:
    """For capacities `[layers, tokens, tokens]`, the flow from one top token to these inputs."""
    from scipy import sparse
    from scipy.sparse.csgraph import maximum_flow

    edges = np.rint(capacities * _UNIT).astype(np.int32)[::-1]
    tokens, flows = edges.shape[1], np.zeros(edges.shape[1], np.float32)
    if len(edges) == 1:
        return capacities[0, source.start]
    # Node 0 is the source, each level's tokens follow from the top down, and the sink is last.
    blocks = [edges[0, source], *edges[1:-1], np.ones((tokens, 1), np.int32)]
    levels = sparse.block_diag([sparse.coo_array(blocks[0]), *blocks[1:]])
    size = levels.shape[0] + 1
    graph = sparse.csr_array((levels.data, (levels.row, levels.col + 1)), shape=(size, size))
    graph.eliminate_zeros()
    for patch in patches:
        graph.data[-tokens:] = edges[-1, :, patch]
        flows[patch] = maximum_flow(graph, 0, size - 1).flow_value / _UNIT
    return flows


def flow(tracer: Tracer) -> Tensor:
    site, source = tracer.structure.sites[0], tracer.structure.class_token
    if len(patches := site.keys.placed.nonzero()[:, 0].tolist()) > MAX_PATCHES:
        raise BicamError(
            f"flow takes at most {MAX_PATCHES} patches, not {len(patches)}: use rollout"
        )
    layers = tracer.run_general(PassOptions(lambda attention: attention.weights().mean(1))).layers
    mixings = torch.stack([layer.kept for layer in layers], dim=1).cpu().numpy()
    capacities = (mixings + np.eye(mixings.shape[-1])) / 2
    flows = np.stack([maximum_flows(image, source, patches) for image in capacities])
    return site.paint(torch.from_numpy(flows))


METHOD = Method("flow", flow, False, by_class=False, poolings=CLASS_TOKEN, cost_of=always(memory=8))
