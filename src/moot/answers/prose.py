"""Pick the value that one sentence gives as its answer."""

import re

from moot.answers.notation import plain_signs, trimmed, undecorated
from moot.answers.quantities import NUMBER_WORDS, SCALES, read_number, split_unit
from moot.answers.reading import has_words, read

_MAX_WORDS = 8

_MATH = re.compile(r"\$\$(.+?)\$\$|\\\[(.+?)\\\]|\\\((.+?)\\\)|(?<!\\)\$((?:[^$\\]|\\.)++)\$(?!\d)")
_BOLD = re.compile(r"\*\*([^*]+)\*\*")
_DIGITS = r"(?:\d{1,3}(?:(?:,|\{,\}|,\\!|\\,| (?!\d{3}[-/]))\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
_NUMBER = re.compile(
    rf"(?<![^\W\u3000-\u9fff])(?<![\^{{.])(?P<sign>(?<![)%])-|negative |minus (?<=is minus ))?"
    r"(?:\\?\$|[€£¥₹])?"
    rf"(?P<value>(?:\d+ ?)?\\[dt]?frac\{{-?\d+\}}\{{\d+\}}|\d+(?::\d\d)+|\d+:\d+|(?:\d+ )?\d+/\d+(?![.,]?\d)"
    rf"|-?(?:{_DIGITS})(?:[eE][+-]?\d+| ?(?:\\times|x) ?10\^\{{?-?\d+\}}?)?)"
    rf"(?P<tail> ?\\?%| (?:percent|{'|'.join(scale for scale in SCALES if scale != 'dozen')})\b| ?\\pi\b)?"
)
_NUMBER_WORD, _SCALE = (rf"(?:{'|'.join(words)})\b" for words in (NUMBER_WORDS, SCALES))
_SPELLED = re.compile(
    rf"\b(?:negative )?(?:{_NUMBER_WORD}|a(?= {_SCALE}))"
    rf"(?:[ -](?:{_SCALE}(?:,? (?:and )?{_NUMBER_WORD})?|{_NUMBER_WORD}))*",
    re.I,
)
_RESULT_CUE = re.compile(
    r"(?:\b(?:is|are|was|were|be|equals?|equal to|totals?|total of|to get|comes to|gives|left with|so)|:)"
    r"(?: (?:about|approximately|exactly|only|still|now|then|just|therefore))? ?$",
    re.I,
)
_ASIDE_CUE = re.compile(
    r"\b(?:in|for|after|over|during|within|of|per|on|at|each|every|with|than|the|these|those|all|from|by|"
    r"among|across|between|first|last|next|his|her|their|step|day|week|year|a|an) ?$",
    re.I,
)
_REASON = re.compile(r",? (?:because|since|as shown|given that|assuming|rather than)\b|, not\b")
_OPTION = re.compile(
    r"(?:(?i:option|choice) \(?([A-J])\b|\(([A-Ja-j])\)(?![-(\w])|([A-J])\)|([A-E])[.:] (?![a-z]))"
)
_NAMED_OPTION = re.compile(r"\b(?:(?i:option|choice) \(?([A-J])\b|(?:is|be|choose|pick) \(?([A-J])\)?$)")
_SEVERAL_OPTIONS = re.compile(r"\(?[A-J]\)?(?:,| and| or) \(?[A-J]\b")
_COPULA = re.compile(r"\b(?:is|are|was|were|be) (?!.*\b(?:is|are|was|were|be) )(.+)")
_COMPOUND = re.compile(r"\d+ (?:hours?|minutes?|feet|foot|years?|pounds?),? (?:and )?\d+ [a-z]+")
_QUALIFIER = re.compile(r"(?i)\b(?:than|least|most|not|no|all|any|every|if|or|and|except|multiples?)\b")
_CONNECTIVE = re.compile(
    r"(?i)(?:so|it|is|we|he|she|and|but|or|if|a|an|the|at|in|to|of|no),? (?![-+=*/^<>\\])"
)
_NO_ANSWER = re.compile(
    r"(?i)(?:unknown|unclear|as follows|the following|below|above)\b"
    r"|not (?:sure|clear|known|enough|given|provided|available|yet|\d)"
    r"|i (?:do|can|am)|.*(?:\?|\.\.\.)$|[<\[](?:your|answer|insert)"
)
_REMARK = re.compile(
    r"(?i)(?:(?:100 ?%|also|already|indeed|now|therefore|thus) )?"
    r"(?:(?:in)?correct|wrong|right|reasonable|plausible|consistent|valid|unique|verified|confirmed|"
    r"based on|rounded|simplified|expressed|in (?:its )?(?:simplest|lowest))\b"
)
_SYMBOLIC = re.compile(r"[\^\\+]|^[(\[]")


def whole_value(statement: str) -> str | None:
    """The statement's value if it is nothing but a value: a number, an option or a formula."""
    text = _REASON.split(undecorated(statement))[0]
    if "=" not in text:
        text = text.partition(", which ")[0]
    if (option := _OPTION.match(text)) and not _SEVERAL_OPTIONS.match(text):
        return next(letter for letter in option.groups() if letter).upper()
    if re.fullmatch("[A-Z]", text) or _COMPOUND.fullmatch(text):
        return text
    if re.fullmatch(r"[-\d,.]+!", statement.strip("* ")):  # Outside a formula, it exclaims.
        text = text[:-1]
    if not re.search(r"\w", text) or _NO_ANSWER.match(text) or _CONNECTIVE.match(text) or is_remark(text):
        return None
    *sides, result = map(trimmed, re.split(r"(?<![<>!])=|\\approx", text))
    # In a worked line such as "So 2 + x = 9", the result is the answer. In "2x + y = 9" the equation is.
    worked = bool(sides) and len(set(re.findall(r"(?<![\\a-zA-Z])[a-z](?![a-z])", sides[0]))) < 2
    if (read(text).kind == "number" or (worked and read(text).kind != "list")) and (
        number := _NUMBER.match(result)
    ):
        value, _ = split_unit(result)
        if read_number(spelled := _spell(number).rstrip("%")) == read_number(value) and spelled:
            return _spell(number)
    if read(text).kind in ("number", "list") and not has_words(
        re.sub(" and | or ", ",", split_unit(text)[0])
    ):
        return text
    return None if has_words(text) or re.fullmatch(r"[^\W\d_]{2,}", text) else split_unit(text)[0]


def value_in(sentence: str) -> str | None:
    """The number, formula or option that a sentence of prose concludes with."""
    for bold in reversed(_BOLD.findall(sentence)):
        if (
            not bold.rstrip().endswith(":")
            and not re.match(r"(?i)step", bold)
            and (value := whole_value(bold))
        ):
            return value
    text = plain_signs(sentence).replace("**", "")
    if option := _NAMED_OPTION.search(trimmed(text)):
        return None if option[2] == "I" else option[1] or option[2]
    text = re.sub(r"^\s*(?:\d+[.)]|[-*]|(?i:step) \d+[.:]?) ", "", text)
    claim = _REASON.split(text)[0]
    if formula := _closing_formula(claim):
        return formula
    return _best_value(re.sub(r"(?<![\\\w])\((?=[^()]*[a-z]{3})[^()=\\]*\)", "", claim)) or _best_value(text)


def leading_value(statement: str) -> str | None:
    """The number that a marker is followed by: "The answer is $5 and the tax is $1"."""
    text = plain_signs(statement).lstrip("* ")
    number = None if "=" in text else _NUMBER.match(text)
    return _spell(number) if number and re.match(r" [a-z]{2}", text[number.end() :]) else None


def value_of_boxed_sentence(content: str) -> str | None:
    """Small models box whole sentences: "She sold 72 clips"."""
    text = undecorated(content)
    if not re.match(r"[A-Z][a-z']*(?: [A-Za-z']+)+ ", text) or len(text.split()) < 4:
        return None
    values = [] if _QUALIFIER.search(text) or re.search(r"[\\^<>]", text) else _values(text)
    return values[0][1] if len(values) == 1 else None


def is_remark(statement: str) -> bool:
    """Whether what follows "the answer is" only comments on it: "reasonable", "rounded to 2 places"."""
    return bool(_REMARK.match(statement.lstrip("*_ ")))


def words_in(statement: str, *, labelled: bool = False) -> str | None:
    """The answer in a statement that has no number: "Paris", or "The capital is **Paris**".

    After a label such as "Answer:", even "incorrect" or "not guilty" is one.
    """
    bold = _BOLD.findall(statement)
    text = undecorated(bold[-1] if bold else _REASON.split(statement)[0])
    if verdict := re.match(r"(?i)(yes|no|true|false)[,:;!]", text):
        return verdict[1]
    if copula := _COPULA.search(text):
        subject = text[: copula.start()].strip()
        named_first = re.fullmatch(r"(?!(?:The|It|This|That|Answer)\b)[A-Z]\w*(?: [A-Z]\w*)*", subject)
        text = subject if named_first and copula[1].startswith("the ") else copula[1]
    elif len(text.split()) > 2 and len(spelled := _SPELLED.findall(text)) == 1 and not text.istitle():
        text = text if read_number(spelled[0]) is None else spelled[0]
    if (number := read(text).number) is None and len(text.split()) > _MAX_WORDS:
        return None
    if not re.search(r"\w", text) or _NO_ANSWER.match(text):
        return None
    if not labelled and (is_remark(text) or text.lower().startswith("not ")):
        return None
    return trimmed(text.rstrip("!")) if number is None else str(number)


def _closing_formula(claim: str) -> str | None:
    """A formula without math delimiters that ends a sentence: "So the area is 5√2"."""
    copula = _COPULA.search(claim)
    if not copula or re.search(r"\d \(|=", copula[1]):
        return None
    value = whole_value(split_unit(undecorated(copula[1]))[0])
    return value if value and _SYMBOLIC.search(value) and read(value).kind != "number" else None


def _best_value(text: str) -> str | None:
    """A result after "=" beats one after "is", which beats the first value that is no aside ("in 2 days")."""
    values = [(start, value) for start, value in _values(text) if not f" {text[:start]}".endswith(" not ")]
    if not values:
        return None
    before = [text[max(0, start - 40) : start] for start, _ in values]
    for cue in (re.compile(r"(?:=|\\approx)\s*$"), _RESULT_CUE):
        cued = [value for lead, (_, value) in zip(before, values, strict=True) if cue.search(lead)]
        if cued:
            return cued[-1]
    plain = [value for lead, (_, value) in zip(before, values, strict=True) if not _ASIDE_CUE.search(lead)]
    return plain[0] if plain else values[-1][1]


def _values(text: str) -> list[tuple[int, str]]:
    """Each formula and each number outside the formulas, with where it starts."""
    values, outside = [], list(text)
    for math in _MATH.finditer(text):
        formula = next(group for group in math.groups() if group)
        spoken = "\\text" in formula
        value = whole_value(formula) or (words_in(formula) if spoken else None)
        if value and (spoken or not value.isalpha()):  # A bare letter is a variable.
            values.append((math.start(), value))
            outside[math.start() : math.end()] = " " * len(math[0])
    values += [(number.start(), _spell(number)) for number in _NUMBER.finditer("".join(outside))]
    return sorted(values)


def _spell(number: re.Match[str]) -> str:
    value = re.sub(r"\{,\}|,\\!|\\,|,| (?=\d{3}(?!/))", "", number["value"])
    tail = re.sub(r" ?\\?%| percent", "%", number["tail"] or "")
    return ("-" if number["sign"] else "") + value + tail
