"""The audit's page: the findings with their crops, and the report's viewer for their photos."""

import base64
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from bicam.auditing.findings import Finding
from bicam.auditing.masks import corners
from bicam.explanation import Explanation
from bicam.images import Geometry
from bicam.images.geometry import Box
from bicam.models import Readout
from bicam.runs import storable
from bicam.scanning import ScanRun
from bicam.viewer.packing import pack_jpeg, pack_model, pack_name, pack_photo, short_paths
from bicam.viewer.page import VIEWER, Report, assemble

MOST_FINDINGS, MOST_PHOTOS = 30, 6
"""On the page, and of each finding there. The file then stays small enough to send."""
_CROP_SIDE, _CROP_MARGIN = 144, 1.4


def page_of(
    findings: Sequence[Finding], scan: ScanRun, model: str, readout: Readout, too_small: int
) -> Report:
    """From the scan's stored maps. `too_small` counts the classes that could not be searched."""
    data = pack_model(model, scan.settings["method"], scan.settings["settings"], readout)
    shown = findings[:MOST_FINDINGS]
    keys = [storable(each.path) for finding in shown for each in finding.examples[:MOST_PHOTOS]]
    rows = {row["path"]: row for row in scan.rows_at(keys)}
    scanned = (row["path"] for row in scan.rows("path"))
    names = dict(zip(keys, short_paths(keys, among=scanned), strict=True))

    def photos_of(number: int, finding: Finding) -> Iterator[dict[str, Any]]:
        for example, mask in zip(finding.examples[:MOST_PHOTOS], finding.masks, strict=False):
            row = rows[storable(example.path)]
            result = _explanation(scan, row | {"path": example.path}, finding.target)
            no_contrast = np.zeros(result.values.shape[1:], np.float32)
            geometry = result.geometry[0]
            square = _square_around(mask, geometry)
            yield {
                **pack_name(names[row["path"]]),
                **pack_photo(result, readout, no_contrast),
                "finding": number,
                "mask": base64.b64encode(np.packbits(mask)).decode(),
                "maskSide": len(mask),
                "view": geometry.view,
                "square": square,
                "crop": pack_jpeg(_crop(result.photos[0], geometry, square)),
                "trueClass": row["true_class"],
            }

    summary = scan.summary()
    data |= {
        "summary": summary | {"failed": len(summary["failed"])},
        "tooSmall": too_small,
        "total": len(findings),
        "confirmed": sum(finding.confirmed for finding in findings),
        "findings": [_packed(finding) for finding in shown],
        "photos": [photo for numbered in enumerate(shown) for photo in photos_of(*numbered)],
    }
    return Report(assemble(["audit.html", *VIEWER, "audit.css", "audit.js"], data), readout.task)


def _packed(finding: Finding) -> dict[str, Any]:
    return {
        "label": finding.label,
        "sentences": finding.sentences,
        "confirmed": finding.confirmed,
    }


def _explanation(scan: ScanRun, row: dict[str, Any], target: int) -> Explanation:
    """Of that class alone, which need not be the photo's best."""
    values = next(each["map"] for each in row["evidence"] if each["class"] == target)
    return scan.explanation(row | {"predicted_class": target, "map": values, "true_map": None})


def _square_around(mask: np.ndarray, geometry: Geometry) -> Box:
    """It holds all of the mask, with a margin."""
    left, top, right, bottom = corners(torch.from_numpy(mask), geometry)
    start, end, limits = np.array([(top, left), (bottom, right), geometry.size])
    side = float(max(*(end - start), min(_CROP_MARGIN * max(end - start), min(limits))))
    # Inside the photo where it fits, and centred on the photo where it does not.
    corner = np.clip((start + end - side) / 2, 0, np.maximum(limits - side, 0))
    corner += np.minimum(limits - side, 0) / 2
    top, left = corner.tolist()
    return Box(top, left, side, side)


def _crop(photo: np.ndarray, geometry: Geometry, square: Box) -> np.ndarray:
    """`photo` may be a smaller copy."""
    scales = np.divide(photo.shape[:2], geometry.size)[::-1]
    extent = (np.reshape(square.corners, (2, 2)) * scales).flatten().tolist()
    sides, smooth = (2 * _CROP_SIDE,) * 2, Image.Resampling.BICUBIC
    large = Image.fromarray(photo).transform(sides, Image.Transform.EXTENT, extent, smooth)
    return np.asarray(large.reduce(2))
