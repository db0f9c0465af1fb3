"""Two parties taking turns. Each one's part is a generator that pauses when it must listen."""

from collections import deque
from collections.abc import Callable, Generator

from fedcohort_core import arrays
from fedcohort_core.arrays import Arrays
from fedcohort_core.site.site import Memory

type Part[T] = Generator[None, None, T]


class Line:
    """One party's end of a conversation: the letters it has yet to read, and those to be sent.

    model: the place of the one being trained, or -1. The coordinator is told it.
    """

    def __init__(self) -> None:
        self.inbox: deque[Arrays] = deque()
        self.outbox: list[Arrays] = []
        self.model = -1

    def say(self, letter: Arrays) -> None:
        """Queue a letter, which goes to the other party at the end of this turn."""
        self.outbox.append(letter)

    def hear(self) -> Part[Arrays]:
        """Return the other party's next letter, pausing until there is one."""
        while not self.inbox:
            yield
        return self.inbox.popleft()


class Speaker[T]:
    """Runs one party's part, a turn at a time.

    result: what the part returned, once it is done.
    """

    def __init__(self, part: Callable[[Line], Part[T]]) -> None:
        self.line = Line()
        self.done = False
        self._part = part(self.line)
        self.result: T

    def turn(self, heard: bytes) -> bytes:
        """Take the other's letters, go as far as they allow, and return the letters to send."""
        if heard:
            self.line.inbox.extend(_unbundled(heard))
        if not self.done:
            try:
                next(self._part)
            except StopIteration as end:
                self.done = True
                self.result = end.value
        letters = self.line.outbox
        self.line.outbox = []
        return _bundled(letters)


def _bundled(letters: list[Arrays]) -> bytes:
    """A turn's letters as one message, with each array named "number of its letter/name"."""
    bundle = {}
    for number, letter in enumerate(letters):
        for name, array in letter.items():
            bundle[f"{number}/{name}"] = array
    return arrays.to_bytes(bundle)


def _unbundled(bundle: bytes) -> list[Arrays]:
    letters: dict[int, Arrays] = {}
    for full_name, array in arrays.from_bytes(bundle).items():
        number, _, name = full_name.partition("/")
        letters.setdefault(int(number), {})[name] = array
    return [letters[number] for number in sorted(letters)]


def converse[T, U](
    first: Callable[[Line], Part[T]], second: Callable[[Line], Part[U]]
) -> tuple[T, U]:
    """Run both parts to their ends in this process, and return their results."""
    opener = Speaker(first)
    responder = Speaker(second)
    letters = b""
    while not (opener.done and responder.done):
        letters = opener.turn(letters)
        letters = responder.turn(letters)
    return opener.result, responder.result


class Bookmark:
    """How many chapters of the conversation are done, and the state after the last.

    Every chapter has a round trip, so one party is never more than a chapter ahead. Each keeps its
    last two states, and after a break both go on from the earlier party's.
    """

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._next_chapter = 0
        try:
            self._done = int(memory["bookmark"]["done"])
        except KeyError:
            self._done = 0

    def agree(self, line: Line) -> Part[None]:
        """Exchange bookmarks with the other party, and go back to the earlier of the two."""
        line.say(arrays.named(done=self._done))
        other_bookmark = yield from line.hear()
        self._mark(min(self._done, int(other_bookmark["done"])))

    def pending(self, chapters: int) -> range:
        """Claim the next so many chapters, and return those still to do, counted from the first."""
        already_done = max(self._done - self._next_chapter, 0)
        self._next_chapter += chapters
        return range(already_done, chapters)

    def state(self) -> Arrays:
        """A copy of the state with which the last finished chapter closed."""
        return _copied(self._memory[f"chapter {self._done % 2}"])

    def close_chapter(self, state: Arrays) -> None:
        """Count one more chapter as done, and keep the state to go on from."""
        self._mark(self._done + 1)
        self._memory[f"chapter {self._done % 2}"] = _copied(state)

    def _mark(self, done: int) -> None:
        self._done = done
        self._memory["bookmark"] = arrays.named(done=done)


def _copied(state: Arrays) -> Arrays:
    return {name: array.copy() for name, array in state.items()}
