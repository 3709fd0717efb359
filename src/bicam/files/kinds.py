"""Telling which kind of output bicam wrote a file as, from the file alone."""

import csv
import json
import re
from pathlib import Path

_MARK = rb"bicam ([a-z ]+)"
_PAGE = re.compile(
    rb'<!doctype html>\s*<html lang="en">\s*<head>\s*(<meta [^>]*>\s*)*'
    rb'(<meta name="generator" content="bicam report">|<title>bicam report</title>)'
)
_SVG = re.compile(rb"<\?xml [^>]*>\s*<!DOCTYPE svg .*?<dc:title>" + _MARK + b"<", re.DOTALL)
# A plain table has no place for a mark, so it is known by its columns: those that it always
# has, and those that may follow. One to which a user added a column is theirs.
_TABLES = {
    "metric score method n mean margin difference difference_margin": "",
    "image score flagged": "",
    "table attack tried succeeded": "change n mean std auroc aupr youden_threshold "
    "auroc_of_magnitude score attacked clean detected_at_5% images flagged",
}


def kind_of(path: Path) -> str | None:
    """Such as "figure" or "explanation"; None for a file that bicam did not write."""
    with path.open("rb") as file:
        head = file.read(2048)
    if head[8:9] == b"{" and b"\0" in head[:8]:
        return _tensors(path)
    if head.startswith((b"\x89PNG", b"\xff\xd8", b"RIFF")):
        return _picture(path)
    if head.startswith(b"%PDF"):
        return _pdf(path)
    if _PAGE.match(head):
        return "report"
    if svg := _SVG.match(head):
        return svg[1].decode()
    return "table" if _is_table(path, head) else None


def _tensors(path: Path) -> str | None:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "np") as file:
            stamp = json.loads((file.metadata() or {})["bicam"])
        return stamp["format"].removeprefix("bicam-")
    except SafetensorError, KeyError, TypeError, ValueError:
        return None


def _picture(path: Path) -> str | None:
    from PIL import ExifTags, Image

    try:
        with Image.open(path) as image:
            software = image.info.get("Software") or image.getexif().get(ExifTags.Base.Software)
    except OSError, SyntaxError, ValueError, Image.DecompressionBombError:
        return None
    found = re.fullmatch(_MARK.decode(), str(software))
    return found[1] if found else None


def _pdf(path: Path) -> str | None:
    """A paper that includes a figure holds its mark too, but not just before its last index."""
    content = path.read_bytes()
    index = re.search(rb"startxref\s+(\d+)\s+%%EOF\s*\Z", content[-64:])
    before = content[: int(index[1])][-512:] if index else b""
    found = re.search(rb"/Creator \(" + _MARK + rb"\)[^<>]*>>\s*endobj\s*\Z", before)
    return found[1].decode() if found else None


def _is_table(path: Path, head: bytes) -> bool:
    if head.strip() in (b"", b"[]"):  # No rows.
        return len(head) == path.stat().st_size
    try:
        if head.startswith(b"[\n {"):
            columns = list(dict.fromkeys(k for row in json.loads(path.read_bytes()) for k in row))
        else:
            columns = next(csv.reader([head.splitlines()[0].decode()]))
    except csv.Error, TypeError, ValueError:
        return False
    return any(
        set(always.split()) <= set(columns) <= {*always.split(), *more.split()}
        for always, more in _TABLES.items()
    )
