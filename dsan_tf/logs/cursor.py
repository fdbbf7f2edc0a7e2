"""How far a log has been read, so that the next reading takes only what it has gained.

A file is known by its content, not its name: one that is renamed, copied or compressed after
reading is not read again, and one whose old bytes have changed is read again whole.
"""

import time
import zlib
from dataclasses import dataclass, replace
from typing import IO

from pydantic import BaseModel

from dsan_tf.core.columns import Role
from dsan_tf.logs.evidence import Evidence
from dsan_tf.logs.json_files import decode
from dsan_tf.logs.streams import MAX_LINE, WHOLE, File, Span

_EDGE = 4096  # bytes at each end of what was read, with checksums of their own
_CHUNK = 4 * 2**20
# A file that has only grown is checked at those ends and in one block of this size, each in turn,
# so that an update takes no longer as the file grows.
BLOCK = 256 * 2**20
SETTLED_SECONDS = 86_400  # after which a last line with no line end is taken to be whole


@dataclass(frozen=True)
class Bookmark:
    """What has been read of one file."""

    name: str
    stamp: tuple[int, int, int, int]  # its inode, size, and times of change
    read: int = 0  # bytes, after decompression
    lines: int = 0
    head: int = 0  # checksums: of the first bytes read, of the last, and of all
    tail: int = 0
    checksum: int = 0
    waiting: bool = False  # whether half a line was left
    blocks: tuple[tuple[int, int], ...] = ()  # `read` and `checksum` at the end of each full one
    turn: int = 0  # which block is checked next


class Cursor(BaseModel):
    """Store it as JSON between readings. It holds sizes and checksums, and no row or id."""

    files: list[Bookmark] = []
    # What the rows so far have settled, which a few new ones might not.
    timed: bool = True
    by_visitor: bool = False  # whether there is no session column
    per_visitor: bool = False
    day_order: str | None = None
    evidence: Evidence = Evidence()
    event_types: dict[str, Role] = {}


class Bookmarks:
    """One pass over a log's files, against a cursor."""

    def __init__(self, cursor: Cursor) -> None:
        self._by_stamp = {(mark.stamp, mark.name): mark for mark in cursor.files}
        self._by_head: dict[int, dict[int, list[Bookmark]]] = {}  # by its size, then its checksum
        for mark in sorted(cursor.files, key=lambda mark: -mark.read):
            if mark.read:
                heads = self._by_head.setdefault(min(mark.read, _EDGE), {})
                heads.setdefault(mark.head, []).append(mark)

    def unchanged(self, file: File) -> Bookmark | None:
        mark = self._by_stamp.get((_stamp(file), file.name))
        return None if mark is None or mark.waiting else mark

    @staticmethod
    def blank(file: File) -> Bookmark:
        return Bookmark(file.name, _stamp(file), waiting=file.end is not None)

    def advance(self, file: File, by_lines: bool) -> tuple[Bookmark, Span | None]:
        """The file's next bookmark, and what is to be read of it, if anything."""
        stamp = _stamp(file)
        old = replace(self._start_of(file, stamp), name=file.name, stamp=stamp, waiting=False)
        end = max(file.end, old.read) if by_lines and file.end is not None else None
        with file.open_bytes(Span(old.read, end, inode=stamp[0])) as stream:
            new = replace(_extended(old, stream), waiting=end is not None and end < stamp[1])
        if new.read == old.read:
            return new, None
        with file.open_bytes() as stream:
            head = zlib.crc32(stream.read(min(new.read, _EDGE)))
        # Only a file that is not compressed is ever checked by its tail.
        new = replace(new, head=head, tail=0 if file.codec else _tail(file, new.read))
        return new, Span(old.read, new.read, old.lines + 1, stamp[0]) if by_lines else WHOLE

    def _start_of(self, file: File, stamp: tuple[int, int, int, int]) -> Bookmark:
        """The longest earlier reading that this file begins with."""
        with file.open_bytes() as stream:
            head = stream.read(_EDGE)
        for size in sorted(self._by_head, reverse=True):
            for mark in self._by_head[size].get(zlib.crc32(head[:size]), []):
                if _begins_with(file, stamp, mark):
                    return replace(mark, turn=(mark.turn + 1) % (len(mark.blocks) + 1))
        return Bookmark(file.name, stamp)


def without_half_line(file: File) -> File:
    """A text file as far as its last line end, since a writer may be in the middle of a line."""
    if file.codec or age_of(file) > SETTLED_SECONDS:
        return file
    size = file.path.stat().st_size
    for start in (max(size - reach, 0) for reach in (_EDGE, MAX_LINE)):
        with file.open_bytes(Span(start, size)) as stream:
            tail = stream.read()
        # A last \r may be half of a line end.
        if (end := tail.rfind(b"\n") + 1 or tail.rfind(b"\r", 0, -1) + 1) or not start:
            is_record = isinstance(decode(tail[end:].decode("latin-1")), dict)
            return replace(file, end=size if is_record else start + end)
    return file


def age_of(file: File) -> float:
    """Seconds since it was written to."""
    return time.time() - file.path.stat().st_mtime


def _stamp(file: File) -> tuple[int, int, int, int]:
    found = file.path.stat()
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def _begins_with(file: File, stamp: tuple[int, int, int, int], mark: Bookmark) -> bool:
    bounds = [(0, 0), *mark.blocks, (mark.read, mark.checksum)]
    if not file.codec:
        if stamp[1] < mark.read:
            return False
        if stamp == mark.stamp:
            return _tail(file, mark.read) == mark.tail
        if stamp[0] == mark.stamp[0] and stamp[1] > mark.stamp[1]:
            if _tail(file, mark.read) != mark.tail:
                return False
            bounds = bounds[mark.turn : mark.turn + 2]
    (start, checksum), (end, expected) = bounds[0], bounds[-1]
    with file.open_bytes(Span(start, end)) as stream:
        while chunk := stream.read(_CHUNK):
            start, checksum = start + len(chunk), zlib.crc32(chunk, checksum)
    return (start, checksum) == (end, expected)


def _tail(file: File, end: int) -> int:
    with file.open_bytes(Span(max(end - _EDGE, 0), end)) as stream:
        return zlib.crc32(stream.read())


def _extended(mark: Bookmark, stream: IO[bytes]) -> Bookmark:
    read, lines, checksum, blocks = mark.read, mark.lines, mark.checksum, mark.blocks
    while chunk := stream.read(min(_CHUNK, BLOCK)):
        read, checksum = read + len(chunk), zlib.crc32(chunk, checksum)
        lines += chunk.count(b"\n") or chunk.count(b"\r")
        if read // BLOCK > len(blocks):
            blocks += ((read, checksum),)
    return replace(mark, read=read, lines=lines, checksum=checksum, blocks=blocks)
