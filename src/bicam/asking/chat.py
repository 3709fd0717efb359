"""One question about one photo, put to the model through its own processor and chat template."""

import inspect
import json
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, final

import torch
from PIL import Image
from torch import Tensor, nn

from bicam.asking.words import encode
from bicam.errors import BicamError, NotFiniteError, failing_as
from bicam.images import Views, measure_views
from bicam.models import Model
from bicam.models.vision_language import writer_of
from bicam.tracing import Tower, tower_of

_FEW = 16
"""An input of so many numbers says how the photo was cut up, and is no picture."""


@final
class Chat:
    """For use inside `model.frozen()`, which gives the `modules`."""

    def __init__(
        self,
        model: Model,
        modules: list[nn.Module],
        photo: Image.Image | None,
        question: str,
        processing: Mapping[str, Any] | None = None,
    ) -> None:
        self.model, self.modules, self.photo, self.question = model, modules, photo, question
        self.writer, self.tokenizer = writer_of(model), model.processor.tokenizer
        self.check_text("question", question)
        self._processing = _as_json(model, {} if processing is None else processing)
        processed = _processed(model.processor, photo, question, self._processing)
        self.inputs = dict(processed.to(model.device))
        if photo is not None and not isinstance(self.inputs.get("pixel_values"), Tensor):
            raise BicamError(f"the processor of {model.name} gives no pixel_values for a photo")
        if photo is not None:
            self.inputs["pixel_values"] = model.place(self.inputs["pixel_values"])
        self.prompt: Tensor = self.inputs["input_ids"]
        self._check_length(1)

    def without_photo(self) -> Chat:
        return Chat(self.model, self.modules, None, self.question)

    @cached_property
    def controls(self) -> dict[int, str]:
        """The tokens that stand for no text, such as an image's place or a turn's end."""
        added = self.tokenizer.added_tokens_decoder.items()
        return {number: token.content for number, token in added if token.special}

    def check_text(self, name: str, text: str) -> None:
        with failing_as(f"the {name} is not valid Unicode", UnicodeError):
            text.encode()
        for control in self.controls.values():
            if control in text:
                raise BicamError(
                    f"the {name} holds {control}, which {self.model.name} takes for a control "
                    "token: leave it out, as the chat template adds those that are needed"
                )

    def _check_length(self, answer: int) -> None:
        limit = getattr(self.writer.config.get_text_config(), "max_position_embeddings", None)
        if limit and (count := self.prompt.shape[1] + answer) > limit:
            raise BicamError(
                f"the photo, the question and the answer take {count} tokens, and "
                f"{self.model.name} reads at most {limit}"
            )

    @property
    def size(self) -> tuple[int, int]:
        assert self.photo is not None
        return self.photo.height, self.photo.width

    @cached_property
    def views(self) -> Views:
        settings = self.model.processor.image_processor.to_json_string()
        return _views(self.model.processor, settings, self._processing, *self.size)

    @cached_property
    def tower(self) -> Tower:
        with failing_as(f"{self.model.name} failed on the photo"):
            return tower_of(self.model, self.modules, self.inputs, self.views, self._kind())

    def _kind(self) -> Hashable:
        """What two photos share if the tower runs alike on both."""
        tensors = (x for x in self.inputs.values() if isinstance(x, Tensor))
        of_photo = (x for x in tensors if x.shape != self.prompt.shape)
        each = (str(x.tolist()) if x.numel() <= _FEW else x.shape for x in of_photo)
        return self.views.shape, *each

    def generate(self, max_tokens: int) -> tuple[list[int], bool]:
        """The greedy answer's tokens, and whether it was cut short."""
        with failing_as(f"{self.model.name} failed to answer"):
            written = self.model.module.generate(  # type: ignore[operator]
                **self.inputs,
                do_sample=False,
                num_beams=1,
                max_new_tokens=max_tokens,
                return_dict_in_generate=False,
            )
        tokens = written[0, self.prompt.shape[1] :].tolist()
        ends = self.writer.generation_config.eos_token_id
        # An image's token in the answer could not be read back in, since it has no image.
        ends = [*(ends if isinstance(ends, list) else [ends]), self.image_token]
        length = next((n for n, token in enumerate(tokens) if token in ends), len(tokens))
        return tokens[:length], length == max_tokens

    @property
    def image_token(self) -> int | None:
        return getattr(self.writer.config, "image_token_id", None)

    def tokens_of(self, answer: str) -> list[int]:
        """With the space, if any, that the chat template puts before an answer."""
        self.check_text("answer", answer)
        asked = _messages(None, self.question)
        reply = {"role": "assistant", "content": [{"type": "text", "text": "X"}]}
        with failing_as(f"the chat template of {self.model.name} takes no answer"):
            prompt = self.model.processor.apply_chat_template(asked, add_generation_prompt=True)
            whole = self.model.processor.apply_chat_template([*asked, reply])
        space = " " if whole.startswith(f"{prompt} X") else ""
        tokens = encode(self.tokenizer, space + answer.strip())
        self._check_length(len(tokens))
        return tokens

    def logits(self, tokens: Sequence[int]) -> Tensor:
        """`[tokens, vocabulary]` in float32, from one pass that is shown the tokens before each."""
        self._check_length(len(tokens))
        earlier, inputs = self.prompt.new_tensor([tokens[:-1]]), dict(self.inputs)
        for name, value in self.inputs.items():
            if isinstance(value, Tensor) and value.shape == self.prompt.shape:
                # What marks each token's kind marks text with zero.
                marks = torch.full_like(earlier, int(name == "attention_mask"))
                inputs[name] = torch.cat([value, earlier if name == "input_ids" else marks], 1)
        if "logits_to_keep" in inspect.signature(self.writer.forward).parameters:
            inputs["logits_to_keep"] = len(tokens)
        with failing_as(f"{self.model.name} failed to read the answer"):
            logits = self.model.module(**inputs, use_cache=False).logits[0, -len(tokens) :].float()
        if not logits.isfinite().all():
            raise NotFiniteError(f"the output of {self.model.name} holds NaN or infinity")
        return logits


def log_probabilities(logits: Tensor, tokens: Sequence[int]) -> Tensor:
    """Of each row's token."""
    return logits.log_softmax(1)[range(len(tokens)), list(tokens)]


def _messages(photo: Image.Image | None, question: str) -> list[dict[str, Any]]:
    shown = [] if photo is None else [{"type": "image", "image": photo}]
    return [{"role": "user", "content": [*shown, {"type": "text", "text": question}]}]


def _as_json(model: Model, processing: Mapping[str, Any]) -> str:
    """A processor only warns of a setting that it does not know."""
    if not isinstance(processing, Mapping):
        raise BicamError(f"processing is a dict of the processor's settings, not {processing!r}")
    for key in processing:
        if key not in model.processor.image_processor.valid_kwargs.__annotations__:
            raise BicamError(f"the image processor of {model.name} has no setting {key!r}")
    with failing_as("processing takes plain values", TypeError):
        return json.dumps(dict(processing))


def _processed(processor: Any, photo: Image.Image | None, question: str, processing: str) -> Any:
    what = "the question alone" if photo is None else f"a {photo.width} x {photo.height} photo"
    with failing_as(f"the processor failed on {what}"):
        return processor.apply_chat_template(
            _messages(photo, question),
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs=json.loads(processing),
        )


@lru_cache(maxsize=64)
def _views(processor: Any, settings: str, processing: str, height: int, width: int) -> Views:
    """Remembered by the `settings` too, since a processor can be changed at any time."""
    return measure_views(
        lambda photo: _processed(processor, photo, "?", processing)["pixel_values"], height, width
    )
