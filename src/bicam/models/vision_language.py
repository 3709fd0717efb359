"""Models that write about an image. They bring a processor in place of a `Preprocess`."""

from dataclasses import replace
from typing import Any

from bicam.errors import BicamError
from bicam.models.adapter import TEXT_ONLY
from bicam.models.model import Model
from bicam.models.readout import WORDS
from bicam.models.registry import library_model
from bicam.models.transformers_processors import chat_processor_of


def writes_words(model: Model) -> bool:
    library = library_model(model.module)
    return library is not None and library.adapter.writes(library.model)


def writer_of(model: Model) -> Any:
    """The transformers model itself, under any adapter."""
    library = library_model(model.module)
    assert library is not None
    return library.model


def with_processor(model: Model, given: Any) -> Model:
    """The model with the `given` processor, or else its own."""
    writer = writer_of(model)
    if "image" not in writer.input_modalities:
        raise BicamError(TEXT_ONLY.format(name=model.name))
    if writer.config.is_encoder_decoder:
        raise BicamError(f"{model.name} is an encoder-decoder, and ask needs a chat model")
    processor = (model.processor or chat_processor_of(writer)) if given is None else given
    if not (hasattr(processor, "image_processor") and hasattr(processor, "tokenizer")):
        raise BicamError(
            f"the preprocess of {model.name} is its whole processor, as AutoProcessor gives it; "
            f"not a {type(processor).__name__}"
        )
    if not processor.chat_template:
        raise BicamError(f"the processor of {model.name} has no chat template, which ask needs")
    return replace(model, processor=processor, stated_task=WORDS, labels=None)
