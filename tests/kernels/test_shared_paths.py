from random import Random

from kvgrove.kernels.interface import Batch
from kvgrove.kernels.shared_paths import Path, cover_with_paths, find_sharing


def test_nested_prefixes_become_nested_paths():
    chunks = [
        (17, 1, [1, 2, 3, 4, 10]),
        (18, 1, [1, 2, 3, 4, 11]),
        (13, 1, [1, 2, 3, 12]),
        (9, 1, [1, 2, 13]),
        (8, 12, [1, 2, 14, 15, 16]),  # too many queries to gain
    ]
    assert cover_with_paths(Batch.pack(chunks, 4), 4, 8, 4) == [
        Path([0, 1, 2, 3], 0, 8),
        Path([0, 1], 8, 16),  # page 3 alone is too short for a path of three
        Path([0], 16, 18),
        Path([1], 16, 19),
        Path([2], 8, 14),
        Path([3], 8, 10),
        Path([4], 0, 20),
    ]


def test_paths_cover_every_context_once_and_share_only_equal_past_pages():
    rng = Random(0)
    shared = 0
    for _ in range(300):
        chunks = [
            (rng.randint(0, 20), rng.randint(1, 4), rng.choices([0, 1], [5, 1], k=12))
            for _ in range(rng.randint(1, 8))
        ]
        paths = cover_with_paths(Batch.pack(chunks, 2), 2, rng.choice([1, 4, 8]), 3)
        for sequence, (start, count, table) in enumerate(chunks):
            own = [path for path in paths if sequence in path.sequences]
            covered = [position for path in own for position in range(path.start, path.stop)]
            assert covered == list(range(start + count))
            for path in own[:-1]:
                shared += 1
                assert path.stop <= start
                assert table[: path.stop // 2] == chunks[path.sequences[0]][2][: path.stop // 2]
    assert shared > 100


def test_every_common_past_page_is_shared_wherever_its_sequences_stand_in_the_batch():
    rng = Random(1)
    for _ in range(100):
        chunks = [
            (rng.randint(0, 5), 1, rng.choices([1, 256], [3, 1], k=6))
            for _ in range(rng.randint(2, 8))
        ]
        paths = cover_with_paths(Batch.pack(chunks, 1), 1, 1, 1)
        prefixes = {tuple(table[: n + 1]) for start, _, table in chunks for n in range(start)}
        assert sum(path.stop - path.start for path in paths) == len(prefixes) + len(chunks)


def test_paths_past_the_greatest_depth_are_left_to_each_sequence():
    chunks = [(pages, 1, [*range(pages), 9]) for pages in (1, 2, 3, 4)]
    sharing = find_sharing(Batch.pack(chunks, 1), 1, 1, 1, max_depth=2)
    paths = [(sorted(sharing.order[first:end]), *span) for first, end, *span in sharing.paths]
    assert paths == [([0, 1, 2, 3], 0, 1), ([1, 2, 3], 1, 2)]
    assert dict(zip(sharing.order, sharing.shared_tokens, strict=True)) == {0: 1, 1: 2, 2: 2, 3: 2}
