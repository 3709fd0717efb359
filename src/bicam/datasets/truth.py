"""Each image's true class in a model, from its folder or from its row of a list."""

from pathlib import Path
from typing import Any

from bicam.datasets.tables import match_classes
from bicam.labels import Labels


def classes_by_folder(
    paths: list[Path], root: Path, labels: Labels, mapping: dict[str, Any]
) -> dict[Path, int | None]:
    """The nearest folder that names a class. Either all folders of images do, or none."""

    def name_of(folder: Path) -> str | None:
        names = folder.relative_to(root).parts[::-1]
        return next((name for name in names if name in mapping or labels.matches(name)), None)

    names = {folder: name_of(folder) for folder in {path.parent for path in paths} - {root}}
    if not any(names.values()):
        return dict.fromkeys(paths)
    names = {folder: name or folder.name for folder, name in names.items()}
    matched = match_classes(sorted(filter(None, names.values())), labels, mapping)
    return {path: matched.get(names.get(path.parent) or "") for path in paths}


def classes_by_label(
    images: dict[Path, str | None], labels: Labels, mapping: dict[str, Any]
) -> dict[Path, int | None]:
    """A label is a class's name or, failing that, its index."""
    names = sorted(set(filter(None, images.values())))
    indices = {name: name for name in names if name.isdecimal()}
    matched = match_classes(names, labels, indices | mapping)
    return {path: matched.get(name or "") for path, name in images.items()}
