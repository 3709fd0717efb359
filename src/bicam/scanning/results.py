"""Reading a scan: its summary, its rows as explanations, and its pictures."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, final

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from bicam.errors import BicamError, noting
from bicam.explanation import Explanation
from bicam.files import PathLike
from bicam.images import (
    Entry,
    Extras,
    Geometry,
    Photo,
    rows_of,
)
from bicam.labels import Labels
from bicam.methods import DEFAULT, find_method, format_method
from bicam.models import REGRESSION, Source, load
from bicam.models.identity import mismatch
from bicam.runs import content_of, find_row, read_settings, rows_in_order, shard_paths
from bicam.runs.shards import open_shard
from bicam.scanning.pictures import as_seen, draw_mean_maps, grey, mean_maps
from bicam.scanning.sources import number_in
from bicam.scanning.summary import class_summary, largest_errors, surest_mistakes, value_summary
from bicam.viewer import Report, view
from bicam.viewer.packing import short_paths

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_NOT_STORED = "{} holds no {}: use the result of scan, which reuses its rows if you call it again"


@final
class ScanRun:
    """The folder that `scan` wrote. It is read a few shards at a time.

    From `scan`, it also says how many rows that call `reused`, and which files it `skipped`,
    and can draw the images that had no file.
    """

    def __init__(
        self,
        folder: PathLike,
        reused: int = 0,
        skipped: Sequence[str] = (),
        entries: Sequence[Entry] = (),
        extras: Extras | None = None,
        keys: Sequence[str] = (),
    ) -> None:
        self.folder, self.settings = Path(folder), read_settings(folder)
        self.reused, self.skipped = reused, list(skipped)
        self._entries, self._extras, self._keys = entries, extras or {}, keys
        if self.settings.get("job") != "scan":
            raise BicamError(f"{folder} is not the run of a scan")

    def rows(self, *columns: str) -> Iterator[dict[str, Any]]:
        """The explained images' rows, sorted by path, with these columns or with all."""
        return rows_in_order(shard_paths(self.folder, "part"), list(columns) or None)

    def rows_at(self, paths: Sequence[str]) -> Iterator[dict[str, Any]]:
        """The whole rows that have these values of `path`, in no fixed order."""
        wanted = pa.array(paths, pa.string())
        for path in shard_paths(self.folder, "part"):
            shard = open_shard(path)
            is_wanted = pc.is_in(shard.read(["path"])["path"], wanted)
            if pc.any(is_wanted).as_py():
                yield from shard.read().filter(is_wanted).to_pylist()

    @cached_property
    def _labels(self) -> Labels:
        return Labels(self.settings["labels"], self.settings.get("synonyms", True))

    @property
    def _has_values(self) -> bool:
        return self.settings["task"] == REGRESSION

    def summary(self) -> dict[str, Any]:
        failed = rows_in_order(shard_paths(self.folder, "failed"), ["error"])
        if self._has_values:
            found = value_summary(self.rows, self.settings["labels"][self.settings["target"]])
        else:
            found = class_summary(self.rows, self._labels)
        return found | {"failed": [row["error"] for row in failed]}

    def explanation(self, row: Mapping[str, Any] | PathLike) -> Explanation:
        """From a row or its path: the predicted class's map and, for a mistake, the true class's.

        The photo is read again. If it is gone or was edited, the maps are drawn on grey.
        """
        row = self._find(row) if isinstance(row, str | Path) else dict(row)  # type: ignore[arg-type]
        if isinstance(row["error"], str):
            raise BicamError(row["error"])
        maps, classes = [np.stack(row["map"])], [int(row["predicted_class"])]
        if np.ndim(row["true_map"]) > 0:  # With no mistake it is None or, from pandas, NaN.
            maps.append(np.stack(row["true_map"]))
            classes.append(int(row["true_class"]))
        geometry = Geometry.from_dict(
            {k: np.asarray(v).tolist() for k, v in row["geometry"].items()}
        )
        photo = grey(geometry.size)
        with noting([]):
            size, found = as_seen(self._image(row), self.settings["preprocess"])
            photo = found if size == tuple(geometry.size) else photo
        return Explanation(
            values=torch.tensor(np.stack(maps), dtype=torch.float32)[None],
            classes=torch.tensor([classes]),
            logits=torch.tensor(np.array(row["logits"], np.float32))[None],
            versus=None,
            names=tuple(self.settings["labels"]),
            method=self.settings["method"],
            settings=self.settings["settings"],
            signed=find_method(self.settings["method"]).signed,
            fast_path=False,
            model=f"sha256:{self.settings['weights'][:12]}",
            task=self.settings["task"],
            geometry=(geometry,),
            photos=(photo,),
            sources=(row["path"],),
            synonyms=self._labels.synonyms,
        )

    def _image(self, row: Mapping[str, Any]) -> Photo:
        if (number := number_in(row["path"])) is None:
            # A row of version 1 does not know its file's content.
            if row.get("content") and row["content"] != content_of([row["path"]]):
                raise BicamError(f"{row['path']} was edited after the scan: scan again")
            return row["path"]
        if not self._entries:
            raise BicamError(_NOT_STORED.format(self.folder, "images"))
        return self._entries[number].image

    def _find(self, path: PathLike) -> dict[str, Any]:
        spellings = [str(path), str(Path(path).absolute()), str(Path(path).resolve())]
        if row := find_row(shard_paths(self.folder), spellings):
            return row
        raise BicamError(f"{self.folder} has no row for {path}")

    def mean_maps(self) -> dict[int, tuple[np.ndarray, int]]:
        """Per true class (or predicted, where there is none), its mean map and image count.

        Each map is first scaled to a mean magnitude of 1, so that every image counts alike.
        """
        return mean_maps(self.rows)

    def plot_mean_maps(self, limit: int = 40) -> Figure:
        """The mean maps on one scale. Evidence that is always in one place stands out."""
        if not (means := self.mean_maps()):
            raise BicamError(f"{self.folder} holds no maps")
        signed = find_method(self.settings["method"]).signed
        return draw_mean_maps(means, self._labels, limit, signed=signed, of_values=self._has_values)

    def report(
        self,
        model: Source,
        output: PathLike | None = None,
        limit: int = 24,
        progress: Callable[[int, int], None] | None = None,
    ) -> Report:
        """The interactive report of the most confident mistakes, or of the largest errors.

        It shows the run's method if a report can, and otherwise the default one.
        """
        loaded = load(model)
        if not loaded.stated_task:
            loaded = replace(loaded, stated_task=self.settings["task"])  # As the scan settled it.
        if other := mismatch(self.settings, loaded):
            raise BicamError(f"{self.folder} was made with {other}")
        worst = largest_errors if self._has_values else surest_mistakes
        column = "true_value" if self._has_values else "true_class"
        if not (wrong := worst(self.rows, limit, column, "content")):
            raise BicamError(f"{self.folder} has no mistakes to report")
        images, truth = [self._image(row) for row in wrong], [row[column] for row in wrong]
        name, settings = self.settings["method"], self.settings["settings"]
        is_linear = find_method(name).cost(settings).linear
        method = format_method(name, settings) if is_linear else DEFAULT
        scanned = (row["path"] for row in self.rows("path"))
        return view(
            loaded,
            images,
            output,
            method=method,
            truth=truth,
            target=self.settings.get("target"),
            names=short_paths([row["path"] for row in wrong], among=scanned),
            inputs=self._inputs_of(wrong),
            progress=progress,
        )

    def _inputs_of(self, rows: list[dict[str, Any]]) -> Extras:
        if not self._extras:
            if self.settings.get("behaviour", {}).get("inputs"):
                raise BicamError(_NOT_STORED.format(self.folder, "inputs"))
            return {}
        return rows_of(self._extras, [self._keys.index(row["path"]) for row in rows])
