"""A file's text as lines, with a way to look ahead for what spans several."""

import io
import itertools
from collections.abc import Iterator


class Cursor:
    def __init__(self, blocks: Iterator[str]) -> None:
        """Each block ends at a line's end, but for those of a very long line of JSON."""
        self._blocks = blocks
        self._put_back: list[str] = []
        self._text = ""
        self._lines = io.StringIO()
        self.lines = itertools.chain.from_iterable(self._each_block())

    def head(self, lines: int, chars: int) -> list[str]:
        """The first lines, which stay unread."""
        head: list[str] = []
        while len(head) < lines and chars > 0 and (block := self.take()):
            head += io.StringIO(block, newline="")
            chars -= len(block)
        self.put_back("".join(head))
        return head[:lines]

    def here(self) -> tuple[str, int]:
        """The block at hand, and where its next line begins."""
        return self._text, self._lines.tell()

    def move_to(self, at: int) -> None:
        self._lines.seek(at)

    def take(self) -> str:
        """The rest of the block at hand, else the next block. Empty at the file's end."""
        if rest := self._lines.read():
            return rest
        return self._put_back.pop() if self._put_back else next(filter(None, self._blocks), "")

    def put_back(self, text: str) -> None:
        """Only after `take`."""
        if text:
            self._put_back.append(text)

    def _each_block(self) -> Iterator[io.StringIO]:
        while block := self.take():
            newline = "" if "\r" in block else "\n"  # one kind of ending is found faster
            self._text, self._lines = block, io.StringIO(block, newline=newline)
            yield self._lines
