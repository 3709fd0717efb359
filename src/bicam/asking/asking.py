"""`bicam.ask`."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bicam.asking.chat import Chat, log_probabilities
from bicam.asking.evidence import Settings, TracedAnswer
from bicam.asking.photo import one_photo
from bicam.asking.tam import Tam
from bicam.asking.words import Word, choose, encode, split
from bicam.errors import BicamError, NotFiniteError, check_choice, check_count
from bicam.explanation import Explanation
from bicam.explanation.answer import Answer
from bicam.images import Geometry, Images, Progress, small_copy
from bicam.models import WORDS, Source, load

METHODS = ("bicam+", "tam")


class _Mapped(NamedTuple):
    chosen: list[int]
    maps: list[Tensor]
    geometry: Geometry
    scores: Tensor
    """The log-probability of each word of the answer, and then of any `versus`."""


def ask(
    model: Source,
    image: Images,
    question: str,
    *,
    answer: str | None = None,
    words: Any = None,
    versus: str | None = None,
    method: str = METHODS[0],
    max_tokens: int = 64,
    processing: Mapping[str, Any] | None = None,
    value_range: tuple[float, float] | None = None,
    progress: Progress | None = None,
    **settings: Any,
) -> Explanation:
    """Map what a vision-language model saw for each word of its answer.

        bicam.ask("HuggingFaceTB/SmolVLM-256M-Instruct", "photo.jpg", "What is this?").plot()

    The result has a column for each word, the answer as `text`, and each word's `dependence` on
    the photo.

    Args:
        model: One of transformers' image-text-to-text models, in any form that `load` takes.
        image: One photo: a path, a PIL image, or a uint8 array or tensor.
        answer: The answer to explain. By default the model's own greedy one.
        words: The words to map, each as its text or its number from 0. By default all.
        versus: Explain why one word stands where this one might. With no `words`, that is the
            word in whose place this one is most likely.
        method: "bicam+", or the baseline "tam".
        max_tokens: Where a generated answer is cut short.
        processing: Settings for the model's image processor, such as
            `{"do_image_splitting": False}`.
        value_range: The stored values that mean black and white, such as `(0, 4095)`.
        progress: Called with the steps done and their total: one pass, and then each word.
        settings: For "bicam+": `depths`, the shares of the vision tower's depth between which its
            layers count, and `smoothing`, in patches.
    """
    check_choice("method", method, METHODS)
    check_count("max_tokens", max_tokens)
    for name, text in (("question", question), ("answer", answer), ("versus", versus)):
        if (text is not None or name == "question") and not (
            isinstance(text, str) and text.strip()
        ):
            raise BicamError(f"{name} must be a text that is not empty, not {text!r}")
    if method == "tam" and (versus or settings):
        raise BicamError(
            "tam is unsigned and has no settings, so it takes neither those nor versus"
        )
    tuning = Settings.of(settings)
    photo, source = one_photo(image, value_range)
    loaded = load(model)
    if not loaded.processor:
        raise BicamError(f"{loaded.name} writes no answers, so it cannot be asked: use explain")

    with loaded.frozen() as modules:
        chat = Chat(loaded, modules, photo, question, processing)
        chat.check_text("versus", versus or "")
        tokens, cut_short = (chat.tokens_of(answer), False) if answer else chat.generate(max_tokens)
        text, found = split(chat.tokenizer, tokens)
        if not found:
            raise BicamError(f"the answer {text!r} holds no word")
        chosen, tell = choose(found, words), progress or (lambda done, total: None)
        if versus is None:
            mapped = _each_word(chat, tokens, found, chosen, method, tuning, tell)
        elif words is None or len(chosen) == 1:
            mapped = _against(chat, tokens, found, chosen, versus.strip(), tuning, tell)
        else:
            raise BicamError(f"versus stands against one word: choose one of the words {chosen}")
        unseen = _by_word(chat.without_photo().logits(tokens), tokens, found)

    values = torch.stack(mapped.maps)[None]
    if not values.isfinite().all():
        raise NotFiniteError("a word's map holds NaN or infinity: try float32 or bfloat16 weights")
    dependence = tuple((mapped.scores[: len(found)] - unseen).tolist())
    return Explanation(
        values=values,
        classes=torch.tensor([mapped.chosen]),
        logits=mapped.scores[None],
        versus=torch.tensor([len(found)]) if versus else None,
        names=(*(word.text for word in found), *([versus.strip()] if versus else [])),
        method=method,
        settings={} if method == "tam" else tuning._asdict(),
        signed=method != "tam",
        fast_path=False,
        model=loaded.name,
        task=WORDS,
        geometry=(mapped.geometry,),
        photos=(small_copy(photo),),
        sources=(source,),
        synonyms=False,
        answer=Answer(question, text, tuple(word.span for word in found), dependence, cut_short),
    )


def _by_word(logits: Tensor, tokens: Sequence[int], words: Sequence[Word]) -> Tensor:
    by_token = log_probabilities(logits.detach(), tokens).cpu()
    return torch.stack([by_token[word.tokens].sum() for word in words])


def _each_word(
    chat: Chat,
    tokens: list[int],
    words: list[Word],
    chosen: list[int],
    method: str,
    settings: Settings,
    progress: Progress,
) -> _Mapped:
    steps, maps = 1 + len(chosen), []
    progress(0, steps)
    reader = Tam(chat, tokens) if method == "tam" else TracedAnswer(chat, tokens, settings)
    for done, number in enumerate(chosen, 1):
        progress(done, steps)
        maps.append(reader.of_word(words[number].tokens))
    progress(steps, steps)
    return _Mapped(chosen, maps, reader.canvas.geometry, _by_word(reader.logits, tokens, words))


def _against(
    chat: Chat,
    tokens: list[int],
    words: list[Word],
    candidates: list[int],
    versus: str,
    settings: Settings,
    progress: Progress,
) -> _Mapped:
    """The map of `log p(word) - log p(versus)`, both after the same earlier words."""
    progress(0, 2)
    traced = TracedAnswer(chat, tokens, settings)
    progress(1, 2)
    spelled = {number: encode(chat.tokenizer, words[number].lead + versus) for number in candidates}

    def first_token(number: int) -> Tensor:
        return log_probabilities(traced.logits[words[number].tokens], spelled[number][:1])[0]

    number = max(candidates, key=lambda number: first_token(number).item())
    at, other = words[number].tokens, spelled[number]
    if other == tokens[at]:
        raise BicamError(f"versus is {versus!r}, which is the word that it would stand against")
    own, rival = log_probabilities(traced.logits[at], tokens[at]).sum(), first_token(number)
    values, geometry = traced.of(own - rival), traced.canvas.geometry
    scores, score = _by_word(traced.logits, tokens, words), rival.item()
    if len(other) > 1:  # Its later tokens follow its first, and so need a pass of their own.
        del traced, own, rival
        traced = TracedAnswer(chat, tokens[: at.start] + other, settings)
        rest = log_probabilities(traced.logits[at.start + 1 :], other[1:]).sum()
        values, score = values - traced.of(rest), score + rest.item()
    progress(2, 2)
    return _Mapped([number], [values], geometry, torch.cat([scores, torch.tensor([score])]))
