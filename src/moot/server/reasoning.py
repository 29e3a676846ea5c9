"""Separates a model's thinking from its reply, as the text arrives."""

from typing import Literal

from moot.text.tokenizer import Tokenizer


def thinking_markers(tokenizer: Tokenizer) -> tuple[str, str] | None:
    if tokenizer.thinking is None:
        return None
    return tokenizer.token_text(tokenizer.thinking.start), tokenizer.token_text(tokenizer.thinking.end)


def starts_in_thinking(markers: tuple[str, str] | None, prompt: str, reply_so_far: str = "") -> bool:
    """Whether the template, or the reply being continued, has opened the thinking. A user's words cannot."""
    if markers is None:
        return False
    start, end = markers
    return prompt.rstrip().endswith(start) or reply_so_far.rfind(start) > reply_so_far.rfind(end)


class ReasoningSplitter:
    """Thinking opens the reply or does not occur. The result does not depend on how the text is chunked."""

    def __init__(self, markers: tuple[str, str] | None, thinking: bool) -> None:
        self._start, self._end = markers or ("", "")
        self._part: Literal["opening", "thinking", "reply"] = (
            "reply" if markers is None else "thinking" if thinking else "opening"
        )
        self._held = ""

    def split(self, text: str, last: bool) -> tuple[str, str]:
        """The new thinking and the new reply. What may begin a marker is held back until that is known."""
        text, self._held = self._held + text, ""
        if self._part == "opening":
            opening = text.lstrip()
            if opening.startswith(self._start):
                self._part, text = "thinking", opening.removeprefix(self._start)
            elif self._start.startswith(opening) and not last:
                self._held = text
                return "", ""
            else:
                self._part = "reply"
        if self._part == "reply":
            return "", text
        thinking, ended, reply = text.partition(self._end)
        if ended:
            self._part = "reply"
        elif not last and (cut := text.rfind(self._end[0])) >= 0 and self._end.startswith(text[cut:]):
            thinking, self._held = text[:cut], text[cut:]
        return thinking, reply
