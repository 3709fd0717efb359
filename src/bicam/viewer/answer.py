"""`bicam.view_answer`: a page on which the user clicks a word of the answer."""

import numpy as np

from bicam.errors import BicamError, printable
from bicam.explanation import Explanation
from bicam.explanation.answer import times
from bicam.files import PathLike
from bicam.viewer.packing import pack_model, pack_name, pack_photo, short_paths
from bicam.viewer.page import VIEWER, Report, assemble, check_page


def view_answer(explanation: Explanation, output: PathLike | None = None) -> Report:
    """Make a page of the result of `ask`, and save it to `output` if that is given."""
    if not isinstance(explanation, Explanation) or not (answer := explanation.answer):
        raise BicamError("view_answer takes the result of ask; for a classifier, use view")
    if not explanation.signed:
        raise BicamError(f"the report shows signed maps, and {explanation.method}'s are unsigned")
    if output is not None:
        check_page(output, explanation.sources)
    readout, words = explanation.readout, explanation.classes[0].tolist()
    (path,) = short_paths([explanation.sources[0] or "image 1"])
    no_contrasts = np.zeros_like(explanation.values[0].numpy())
    names = list(map(printable, explanation.names))
    if explanation.versus is not None:
        names[words[0]] += f", and not {names[-1]}"
    data = pack_model(explanation.model, explanation.method, {}, readout) | {
        "columns": "words",
        "short": names,
        "photos": [pack_name(path) | pack_photo(explanation, readout, no_contrasts)],
        "question": answer.question,
        "pieces": answer.pieces(),
        "dependence": answer.dependence,
        "times": list(map(times, answer.dependence)),
        "chances": explanation.probabilities[0].tolist(),
        "opening": max(words, key=lambda word: answer.dependence[word]),
    }
    report = Report(assemble([*VIEWER, "answer.css", "answer.js"], data), readout.task)
    if output is not None:
        report.save(output)
    return report
