"""How a trace ends early."""

from typing import Any

from ..errors import Code
from ..report.reasons import Reason, pack_of, without_addresses


class Uncapturable(BaseException):
    """Not an `Exception`, because model code catches those and takes another path."""

    def __init__(self, text: str, code: Code = Code.UNTRACEABLE, culprit: Any = None) -> None:
        super().__init__(text)
        self.reason = Reason(code, without_addresses(text), pack_of(culprit))
