"""What a model's name stands for: the user's code, a library's model or a folder of files."""

import re
from pathlib import Path

from bicam.errors import BicamError
from bicam.files import PathLike, is_path
from bicam.models.hub import CONFIG, WEIGHTS, Files, resolve
from bicam.models.towers import OPEN_CLIP_CONFIG
from bicam.models.weights import PEFT_CONFIG

NO_REVISION = "revision is for a model on the Hugging Face hub, which {} is not"
_FACTORY = re.compile(r"[A-Za-z_][\w.]*:[A-Za-z_][\w.]*")
_SCRIPT = re.compile(r"(.*[/\\])?(?P<module>[^/\\]+)\.py(:(?P<factory>[\w.]+))?")


def is_factory(source: object) -> bool:
    """Whether it is `package.module:name`. `file.py:name` only looks like one."""
    name = str(source) if is_path(source) else ""
    return bool(_FACTORY.fullmatch(name)) and not _SCRIPT.fullmatch(name)


def is_for_open_clip(files: Files, *, is_encoder: bool) -> bool:
    """timm's repositories of CLIP models also have a config, of the image tower alone."""
    if files.fetch(CONFIG) and (not is_encoder or "model_type" in files.read(CONFIG)):
        return False
    return bool(files.fetch(OPEN_CLIP_CONFIG))


def locate(source: PathLike, revision: str | None) -> Files | str:
    """A model's files, or its name in a library as `LIBRARY/NAME`."""
    name, path = str(source), Path(source).expanduser()
    owner, _, rest = name.rpartition("/")
    if revision is not None and (path.is_dir() or owner == "torchvision"):
        raise BicamError(NO_REVISION.format(name))
    if path.is_dir():
        return Files(path)
    if script := _SCRIPT.fullmatch(name):
        factory = f"{script['module']}:{script['factory'] or 'NAME'}"
        raise BicamError(
            f"{name} names a file, and a model's code is named as it is imported: work in the "
            f"file's folder and leave out .py, as in {factory}"
        )
    if path.is_file():
        raise BicamError(
            f"{name} is a file, and a model is a name or a folder: for a checkpoint, name its "
            f"architecture too, as in -m package.module:factory --weights {name}"
        )
    if not isinstance(source, str) or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise BicamError(f"there is no model folder {name}")
    if owner == "torchvision":
        return name
    if owner in ("", "timm"):
        import timm

        if timm.is_model(rest):
            return f"timm/{rest}@{revision}" if revision else f"timm/{rest}"
        if not owner:
            raise BicamError(f"unknown model {name!r}: it is no timm name, OWNER/NAME or folder")
    return resolve(name, revision, CONFIG, PEFT_CONFIG, OPEN_CLIP_CONFIG)


def base_of(files: Files) -> Files | str:
    """The model that a PEFT adapter was trained on. A file's word is never taken as a factory."""
    if files.fetch(CONFIG) and files.fetch(*WEIGHTS):
        return files
    config = files.read(PEFT_CONFIG)
    advice = "give its base as the model, and the adapter's folder as weights"
    if not (base := config.get("base_model_name_or_path")):
        raise BicamError(f"the adapter {files} does not name its base model: {advice}")
    try:
        return locate(base, config.get("revision"))
    except BicamError as error:
        raise BicamError(f"the base of the adapter {files}: {error}; or {advice}") from error
