"""What a command that can be repeated says of the work that it did not do."""

import sys
from collections.abc import Sequence

from bicam.errors import printable

NAMED = 10


def say_reused(amount: str, skipped: Sequence[str], as_json: bool) -> None:
    """With JSON output this goes to the error stream, so that the JSON stands alone."""
    lines = [f"reused {amount}"]
    if skipped:
        lines.append(f"skipped {len(skipped)} {'file' if len(skipped) == 1 else 'files'}:")
        lines += [f"  {entry}" for entry in skipped[:NAMED]]
    if len(skipped) > NAMED:
        lines.append(f"  and {len(skipped) - NAMED} more")
    print(*map(printable, lines), sep="\n", file=sys.stderr if as_json else sys.stdout)
