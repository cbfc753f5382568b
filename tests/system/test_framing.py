import random

import msgspec

from kvgrove.system.framing import FrameSplitter, frame


def test_frames_survive_any_split_of_the_stream():
    rng = random.Random(0)
    messages = [list(range(rng.choice([0, 1, 5, 300]))) for _ in range(50)]
    stream = b"".join(map(frame, messages))
    for longest_read in (1, 7, 9, 1000, len(stream)):
        splitter, bodies, at = FrameSplitter(), [], 0
        while at < len(stream):
            size = rng.randint(1, longest_read)
            bodies += splitter.feed(stream[at : at + size])
            at += size
        assert [msgspec.msgpack.decode(body) for body in bodies] == messages
