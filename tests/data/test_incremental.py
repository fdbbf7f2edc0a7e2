"""Each row of a log that grows, rotates or is repaired is read once, or knowingly again."""

import gzip
import json
import os
import random
from itertools import pairwise

import pytest

from dsan_tf import DsanError
from dsan_tf.data.incremental import read_events
from dsan_tf.logs import cursor, streams
from dsan_tf.logs.cursor import Cursor
from dsan_tf.logs.log import open_log
from dsan_tf.logs.options import PrepareOptions
from tests.data.logs import T0

HEAD = b"session_id,item_id,timestamp\n"


def csv_line(n):
    return f"s{n // 3},größe{n},{T0 + 7 * n}\n".encode()


def json_line(n):
    return (
        json.dumps({"session": n // 3, "item": f"größe{n}", "time": T0 + 7 * n}).encode() + b"\r\n"
    )


def lines(*span):
    return b"".join(map(csv_line, range(*span)))


def append(path, data):
    with path.open("ab") as file:
        file.write(data)


class Follower:
    def __init__(self, folder):
        self.folder, self.stored = folder / "logs", Cursor().model_dump_json()
        self.folder.mkdir()
        self.file = self.folder / "clicks"

    def read(self):
        """The numbers of the new rows."""
        options = PrepareOptions()
        self.log = open_log(self.folder, options, since=Cursor.model_validate_json(self.stored))
        self.new = read_events(self.log, options, self.folder.parent)
        self.stored = self.new.cursor.model_dump_json()
        return sorted(int(item[5:]) for item in self.new.events["item"].to_pylist())


@pytest.fixture
def follower(tmp_path):
    return Follower(tmp_path)


@pytest.mark.parametrize("seed", range(4))
def test_every_row_is_read_once_however_it_arrives(seed, follower):
    chance, found, written = random.Random(seed), [], 0
    head, line = (HEAD, csv_line) if seed % 2 else (b"", json_line)
    for day in range(3):
        content = head + b"".join(map(line, range(written, written := written + 25)))
        cuts = [0, *sorted(chance.sample(range(len(content)), 4)), len(content)]
        for start, end in pairwise(cuts):
            found += follower.read()
            append(follower.file, content[start:end])
        rotated = follower.folder / f"clicks.{day}"
        if (way := (seed + day) % 3) == 0:
            follower.file.rename(rotated)
        else:  # copied or compressed, and then emptied
            rotated.write_bytes(gzip.compress(content) if way == 1 else content)
            follower.file.write_bytes(b"")
    assert sorted(found + follower.read()) == list(range(written))
    assert (follower.read(), follower.log.whole) == ([], False)
    assert "größe" not in follower.stored


@pytest.mark.parametrize(
    "changed",
    [lines(500), lines(1000).replace(b"e500,", b"e501,"), lines(1001).replace(b"e500,", b"e501,")],
    ids=["shortened", "repaired", "repaired and grown"],
)
def test_a_changed_file_is_read_again_whole(changed, follower):
    follower.file.write_bytes(HEAD + lines(1000))
    follower.read()
    follower.file.write_bytes(HEAD + changed)
    assert len(follower.read()) == changed.count(b"\n")
    assert (follower.log.reread, follower.log.whole) == ([str(follower.file)], True)


def test_the_bytes_read_do_not_grow_with_the_history(follower, monkeypatch):
    monkeypatch.setattr(cursor, "BLOCK", 10_000)
    monkeypatch.setattr(streams.read_block, "__defaults__", (10_000,))
    sizes, read = [], streams._Reader.readinto
    monkeypatch.setattr(streams._Reader, "readinto", lambda *a: sizes.append(read(*a)) or sizes[-1])
    costs = []
    for history in (5000, 25_000):
        follower.file.write_bytes(HEAD + lines(history))
        follower.read()
        append(follower.file, lines(history, history + 9) + b"s,,1\n")
        sizes.clear()
        assert follower.read() == list(range(history, history + 9))
        assert follower.new.audit.examples == {"no item id": [f"{follower.file}:{history + 11}"]}
        costs.append(sum(sizes))
    assert costs[1] < 1.05 * costs[0]


def test_a_repair_in_place_is_noticed_in_a_large_file_that_keeps_growing(follower, monkeypatch):
    monkeypatch.setattr(cursor, "BLOCK", 10_000)
    follower.file.write_bytes(text := HEAD + lines(3000))
    follower.read()
    with follower.file.open("r+b") as file:
        file.seek(text.index(b"\n", len(text) // 2) + 1)
        file.write(b"z")
    counts = []
    for row in range(3000, 3001 + len(text) // 10_000):
        append(follower.file, lines(row, row + 1))
        counts.append(len(follower.read()))
    assert counts.count(1) == len(counts) - 1 and max(counts) > 3000


def test_an_unfinished_file_waits_but_not_forever(follower):
    follower.file.write_bytes(HEAD + lines(3).rstrip())
    (packed := follower.folder / "more.gz").write_bytes(gzip.compress(HEAD + lines(3, 6))[:-9])
    assert follower.read() == [0, 1]
    os.utime(follower.file, (T0, T0))
    assert follower.read() == [2]
    os.utime(packed, (T0, T0))
    with pytest.raises(DsanError, match="cut-short gzip"):
        follower.read()
    packed.write_bytes(gzip.compress(HEAD + lines(3, 6)))
    assert follower.read() == [3, 4, 5]


def test_what_earlier_rows_settled_holds_for_a_few_new_ones(follower):
    def export(name, *days):
        rows = [
            f"{day}-{n},größe{k},{day}/04/2024\n" for day in days for n in (1, 2) for k in (2, 1)
        ]
        (follower.folder / name).write_bytes(HEAD + "".join(rows).encode())
        follower.read()

    export("first", 15, 14, 13)
    export("second", "05")  # alone, neither its month nor its direction could be told
    assert follower.new.events["item"].to_pylist() == ["größe1", "größe2"] * 2
    assert follower.new.events["time"][0].as_py() == 1712275200 * 10**6
