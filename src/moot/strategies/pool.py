"""One token budget for many questions."""

from moot.core.errors import InputError


class BudgetPool:
    """Each question is sure of an even share. What one leaves unspent, those that need more may borrow.

    Its votes must run on one thread.
    """

    def __init__(self, tokens: int, questions: int) -> None:
        if questions < 1 or tokens < questions:
            raise InputError(f"a total budget of {tokens} tokens is too small for {questions} questions")
        self.share, self.savings = divmod(tokens, questions)

    def borrow(self, wanted: int) -> int:
        lent = max(0, min(wanted, self.savings))
        self.savings -= lent
        return lent

    def give_back(self, unspent: int) -> None:
        self.savings += unspent
