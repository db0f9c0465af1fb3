"""Two parties taking turns. Each one's part is a generator that pauses when it must listen."""

from collections import deque
from collections.abc import Callable, Generator

from fedcohort_core import arrays
from fedcohort_core.arrays import Arrays
from fedcohort_core.site.site import Memory

type Part[T] = Generator[None, None, T]


class Line:
    """model: the place of the one being trained, or -1. The coordinator is told it."""

    def __init__(self) -> None:
        self.inbox: deque[Arrays] = deque()
        self.outbox: list[Arrays] = []
        self.model = -1

    def say(self, letter: Arrays) -> None:
        self.outbox.append(letter)

    def hear(self) -> Part[Arrays]:
        while not self.inbox:
            yield
        return self.inbox.popleft()


class Speaker[T]:
    """result: what the part returned, once it is done."""

    def __init__(self, part: Callable[[Line], Part[T]]) -> None:
        self.line, self.done = Line(), False
        self._part = part(self.line)
        self.result: T

    def turn(self, heard: bytes) -> bytes:
        """Take the other's letters, go as far as they allow, and return the letters to send."""
        letters: dict[int, Arrays] = {}
        for key, array in (arrays.from_bytes(heard) if heard else {}).items():
            number, _, name = key.partition("/")
            letters.setdefault(int(number), {})[name] = array
        self.line.inbox.extend(letters[number] for number in sorted(letters))
        try:
            if not self.done:
                next(self._part)
        except StopIteration as end:
            self.done, self.result = True, end.value
        said, self.line.outbox = enumerate(self.line.outbox), []
        return arrays.to_bytes({f"{at}/{n}": a for at, letter in said for n, a in letter.items()})


def converse[T, U](
    first: Callable[[Line], Part[T]], second: Callable[[Line], Part[U]]
) -> tuple[T, U]:
    """Both parts in this process."""
    one, other, letters = Speaker(first), Speaker(second), b""
    while not (one.done and other.done):
        letters = other.turn(one.turn(letters))
    return one.result, other.result


class Bookmark:
    """How many chapters of the conversation are done, and the state after the last.

    Every chapter has a round trip, so one party is never more than a chapter ahead. Each keeps its
    last two states, and after a break both go on from the earlier party's.
    """

    def __init__(self, memory: Memory) -> None:
        self._memory, self._next = memory, 0
        try:
            self._done = int(memory["bookmark"]["done"])
        except KeyError:
            self._done = 0

    def agree(self, line: Line) -> Part[None]:
        line.say(arrays.named(done=self._done))
        self._mark(min(self._done, int((yield from line.hear())["done"])))

    def pending(self, chapters: int) -> range:
        """Those of the next so many chapters that are still to do."""
        start, self._next = self._next, self._next + chapters
        return range(max(self._done - start, 0), chapters)

    def state(self) -> Arrays:
        return {n: a.copy() for n, a in self._memory[f"chapter {self._done % 2}"].items()}

    def close_chapter(self, state: Arrays) -> None:
        self._mark(self._done + 1)
        self._memory[f"chapter {self._done % 2}"] = {n: a.copy() for n, a in state.items()}

    def _mark(self, done: int) -> None:
        self._done = done
        self._memory["bookmark"] = arrays.named(done=done)
