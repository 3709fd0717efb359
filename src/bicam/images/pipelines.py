"""Reading other libraries' preprocessing as the fields of a `Preprocess`."""

from typing import Any

from PIL import Image

from bicam.errors import BicamError

_TO_TENSOR = {"ToTensor", "MaybeToTensor", "ToDtype", "ConvertImageDtype"}
_NO_EFFECT = {"ToImage", "PILToTensor", "ToPILImage", "ToPureTensor", "RGB", "Identity"}
_INSTEAD = "give a bicam.Preprocess, or tensors that you have preprocessed"


def convert(source: Any) -> dict[str, Any]:
    source = getattr(source, "image_processor", source)
    if hasattr(source, "image_mean"):
        return _from_processor(source)
    if hasattr(source, "resize_size"):
        return {
            "size": _size(source.resize_size),
            "crop": _size(source.crop_size),
            "interpolation": _filter(source.interpolation),
            "mean": source.mean,
            "std": source.std,
        }
    if hasattr(source, "transforms"):
        return _from_steps(source.transforms)
    raise BicamError(f"cannot use {type(source).__name__} as preprocess: {_INSTEAD}")


def _size(size: Any) -> Any:
    return size[0] if isinstance(size, list | tuple) and len(size) == 1 else size


def _filter(mode: Any) -> str:
    if isinstance(mode, int):
        return Image.Resampling(mode).name.lower()
    return str(getattr(mode, "value", mode)).removesuffix("-exact")


def _from_steps(steps: Any) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    grey = scaled = False
    for step in steps:
        name = type(step).__name__
        if name == "Resize" and not fields.keys() & {"size", "crop"} and not step.max_size:
            fields |= {"size": _size(step.size), "interpolation": _filter(step.interpolation)}
        elif name == "CenterCrop" and "crop" not in fields:
            fields["crop"] = _size(step.size)
        elif name == "Normalize" and "mean" not in fields:
            fields |= {"mean": [*map(float, step.mean)], "std": [*map(float, step.std)]}
        elif name == "Grayscale" and step.num_output_channels == 1:
            grey = True
        elif name in _TO_TENSOR:
            scaled |= getattr(step, "scale", True)
        elif name not in _NO_EFFECT:
            raise BicamError(f"cannot undo the step {name} of this pipeline: {_INSTEAD}")
    if "size" not in fields or not scaled:
        raise BicamError(f"the pipeline must resize and scale pixels to [0, 1]: {_INSTEAD}")
    for name, neutral in (("mean", 0.0), ("std", 1.0)):
        values = fields.get(name, [neutral])
        fields[name] = values * 3 if len(values) == 1 and not grey else values
    return fields


def _from_processor(processor: Any) -> dict[str, Any]:
    def sides(size: Any) -> Any:
        given = {key: value for key, value in dict(size).items() if value is not None}
        if given.keys() == {"height", "width"}:
            return given["height"], given["width"]
        if given.keys() == {"shortest_edge"} and not getattr(processor, "crop_pct", None):
            return given["shortest_edge"]
        raise BicamError(f"cannot undo the resizing of {type(processor).__name__}: {_INSTEAD}")

    def channels(values: Any) -> list[float]:
        return list(values) if isinstance(values, list | tuple) else [values] * 3

    if not processor.do_resize:
        raise BicamError(f"{type(processor).__name__} does not resize: {_INSTEAD}")
    white = 255 * (processor.rescale_factor if processor.do_rescale else 1)
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    return {
        "size": sides(processor.size),
        "crop": sides(processor.crop_size) if getattr(processor, "do_center_crop", False) else None,
        "interpolation": _filter(processor.resample),
        "mean": [value / white for value in channels(mean)],
        "std": [value / white for value in channels(std)],
        "floor_crop": True,
    }
