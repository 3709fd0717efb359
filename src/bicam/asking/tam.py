"""TAM, the token activation map (Li et al., 2025): an unsigned baseline on the image tokens.

    A[t] = relu(F_image w[t]),  r[k] = relu(F[k] w[t]) for each earlier text token k other than t
    E = sum_k r[k] A[k] / sum_k r[k],  map = rank_filter(relu(A[t] - s E))

`F` is the language model's last states, `w` its output vectors and `s` the least-squares multiple.
A word's map is the mean of its tokens'.
"""

from collections.abc import Sequence
from typing import final

import torch
import torch.nn.functional as F
from torch import Tensor

from bicam.asking.canvas import Canvas
from bicam.asking.chat import Chat
from bicam.errors import BicamError


@final
class Tam:
    def __init__(self, chat: Chat, tokens: Sequence[int]) -> None:
        if (places := chat.tower.tokens) is None:
            raise BicamError(
                f"tam needs image tokens that form a grid, which {chat.model.name} lacks"
            )
        self._places, self.canvas = places, Canvas(chat.views, places.grid, chat.size)
        states: list[Tensor] = []
        decoder = chat.writer.get_decoder()

        def keep_states(module: object, inputs: object, output: Sequence[Tensor]) -> None:
            (of_the_photo,) = output[0]
            states.append(of_the_photo)

        with decoder.register_forward_hook(keep_states):
            self.logits = chat.logits(tokens)
        self._start = chat.prompt.shape[1]
        self._ids = torch.tensor([*chat.prompt[0].tolist(), *tokens])
        is_image = self._ids[:-1] == chat.image_token
        self._is_text = ~torch.isin(self._ids, torch.tensor([*chat.controls, chat.image_token]))
        vectors = chat.writer.get_output_embeddings().weight
        self._vectors = vectors[self._ids.to(vectors.device)].float().cpu()
        self._states = states[0].float().cpu()
        self._image = self._states[is_image]

    def of_word(self, at: slice) -> Tensor:
        positions = range(self._start + at.start, self._start + at.stop)
        return self.canvas.paint(torch.stack([*map(self._of_token, positions)]).mean(0))

    def _of_token(self, position: int) -> Tensor:
        is_other = self._is_text & (self._ids != self._ids[position])
        earlier = is_other[:position].nonzero()[:, 0]
        own = (self._image @ self._vectors[position]).relu()
        relevance = (self._states[earlier] @ self._vectors[position]).relu()
        context = (self._image @ self._vectors[earlier].T).relu() @ F.normalize(relevance, 1, 0)
        multiple = own @ context / (context @ context).clamp(min=1e-12)
        left = (own - multiple * context).relu()
        return _rank_filtered(self._places.paint(self._places.by_image(left)))


def _rank_filtered(maps: Tensor) -> Tensor:
    """Each 3 x 3 window's values, weighted by a Gaussian of their rank's distance from the median.

    Its deviation is the window's coefficient of variation.
    """
    windows = F.unfold(F.pad(maps[:, None], (1, 1, 1, 1), "replicate"), 3).sort(1).values
    variation = windows.std(1, correction=0, keepdim=True) / windows.mean(1, True).clamp(min=1e-12)
    distances = torch.arange(-4, 5)[:, None] / variation.clamp(min=1e-6)
    return (windows * (-(distances**2) / 2).softmax(1)).sum(1).view_as(maps)
