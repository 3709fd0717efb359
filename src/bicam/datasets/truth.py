"""Each image's true class in a model, from its folder or from its row of a list."""

from functools import cache
from pathlib import Path
from typing import Any

from bicam.datasets.folders import is_split_name
from bicam.datasets.tables import how_to_match, mapped_classes, match_classes, spelling
from bicam.errors import BicamError
from bicam.labels import Labels

Folder = tuple[str, ...]
"""The names from below the root down to a folder."""


def classes_by_folder(
    paths: list[Path], root: Path, labels: Labels, mapping: dict[str, Any]
) -> dict[Path, int | None]:
    """The nearest folder that names a class. Either all folders of images do, or none."""
    depth = len(root.parts)
    homes = [path.parts[depth:-1] for path in paths]
    names = _class_names(set(homes) - {()}, labels, mapping)
    if not any(names.values()):
        mapped_classes([], labels, mapping)  # Any row is an error, since it matches nothing.
        return dict.fromkeys(paths)
    for home in sorted(home for home, name in names.items() if name is None):
        if is_split_name(home[-1]):
            raise BicamError(
                f"{root.joinpath(*home)} is a split, and its photos are in no class folder: leave "
                f"it out, pass --no-truth, or {how_to_match(labels)}"
            )
        names[home] = home[-1]
    matched = match_classes(sorted(set(filter(None, names.values()))), labels, mapping)
    classes = {home: matched[name] for home, name in names.items() if name}
    return {path: classes.get(home) for path, home in zip(paths, homes, strict=True)}


def _class_names(
    homes: set[Folder], labels: Labels, mapping: dict[str, Any]
) -> dict[Folder, str | None]:
    """A folder called "train" or "test" is a class only on a level with other class folders."""
    mapped = set(map(spelling, mapping))

    @cache
    def is_class(name: str) -> bool:
        return spelling(name) in mapped or bool(labels.matches(name))

    folders = {(level, name) for home in homes for level, name in enumerate(home)}
    levels = {level for level, name in folders if is_class(name) and not is_split_name(name)}

    def nearest(home: Folder) -> str | None:
        if home[-1] in mapping:
            return home[-1]
        for level, name in reversed(list(enumerate(home))):
            if level in levels and is_class(name):
                return name
        return None

    return {home: nearest(home) for home in homes}


def classes_by_label(
    images: dict[Path, str | None], labels: Labels, mapping: dict[str, Any]
) -> dict[Path, int | None]:
    """The labels that the class map leaves out are all names or all indices."""
    names = sorted(set(filter(None, images.values())))
    matched = mapped_classes(names, labels, mapping)
    try:
        matched |= labels.find_column(name for name in names if name not in matched)
    except BicamError as error:
        raise BicamError(f"in the list's labels, {error}; or {how_to_match(labels)}") from None
    return {path: matched.get(name or "") for path, name in images.items()}
