"""Whether two answers are the same: by exact rules where they suffice, by algebra where they do not."""

from collections.abc import Callable, Sequence

from moot.answers.algebra import MAX_FORMULA_LENGTH, equivalent
from moot.answers.reading import Reading, read

_MAX_UNORDERED_ITEMS = 12

_Algebra = Callable[[str, str], bool]


def answer_key(answer: str) -> str:
    """A canonical spelling. Answers with equal keys are the same; others may be too."""
    return read(answer).key


def same_answer(a: str | None, b: str | None) -> bool:
    """Whether two answers have the same value. A missing or empty answer equals nothing.

    Formulas go to a helper process, so this can block for seconds: see `quick_verdict`.
    """
    return _compare(a, b, equivalent)


def quick_verdict(a: str | None, b: str | None) -> bool | None:
    """What `same_answer` would say, or None if that takes algebra. It never waits."""
    undecided = False

    def defer(_a: str, _b: str) -> bool:
        nonlocal undecided
        undecided = True
        return False

    return _compare(a, b, defer) or (None if undecided else False)


def match_choice(answer: str, choices: Sequence[str]) -> str | None:
    """The one choice that the answer names, however it is dressed: "**(b)**" names "B"."""
    if answer.strip() in choices:
        return answer.strip()
    matches = [choice for choice in choices if quick_verdict(answer, choice)]
    return matches[0] if len(matches) == 1 else None


def _compare(a: str | None, b: str | None, algebra: _Algebra) -> bool:
    if a is None or b is None or not str(a).strip() or not str(b).strip():
        return False
    return _same(read(str(a)), read(str(b)), algebra)


def _same(a: Reading, b: Reading, algebra: _Algebra) -> bool:
    if a.key == b.key:
        return True
    if _count_different_things(a, b):
        return False
    if a.number is not None and b.number is not None and {a.unit, b.unit} == {"%", ""}:
        percent, plain = (a.number, b.number) if a.unit else (b.number, a.number)
        if percent == 100 * plain and not (a.subject and b.subject and a.subject != b.subject):
            return True
    if a.unit and b.unit and a.unit != b.unit:
        return False
    if a.subject and b.subject and a.subject != b.subject:
        return "+" in a.subject and "+" in b.subject and _by_algebra(a, b, algebra)
    if a.kind == b.kind == "list":
        return _same_lists(a, b, algebra)
    if a.kind == b.kind and a.value == b.value:
        return True
    return "formula" in (a.kind, b.kind) and _by_algebra(a, b, algebra)


def _count_different_things(a: Reading, b: Reading) -> bool:
    """One may say more than the other, as "72 paper clips" does beside "72 clips", but nothing else."""
    first, second = ({*side.unit.split(), *side.nouns} for side in (a, b))
    return not (first <= second or second <= first)


def _same_lists(a: Reading, b: Reading, algebra: _Algebra) -> bool:
    if a.ordered != b.ordered or (a.ordered and a.value != b.value):
        return False
    if len(a.items) != len(b.items):
        return ("\\pm" in a.source or "\\pm" in b.source) and _by_algebra(a, b, algebra)
    if a.ordered:
        return all(_same(x, y, algebra) for x, y in zip(a.items, b.items, strict=True))
    if len(a.items) > _MAX_UNORDERED_ITEMS:
        return False
    unmatched = list(b.items)
    for item in a.items:
        partner = next((other for other in unmatched if _same(item, other, algebra)), None)
        if partner is None:
            return False
        unmatched.remove(partner)
    return True


def _by_algebra(a: Reading, b: Reading, algebra: _Algebra) -> bool:
    return all(0 < len(side.source) <= MAX_FORMULA_LENGTH for side in (a, b)) and algebra(a.source, b.source)
