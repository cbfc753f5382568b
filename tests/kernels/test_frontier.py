import torch

from kvgrove.kernels.cpu.memory import HUGE_PAGE_BYTES, Frontier


def test_the_frontier_takes_bounded_steps_stops_at_the_end_and_changes_no_byte():
    rows = torch.full((3, 2 * HUGE_PAGE_BYTES + 5), 7, dtype=torch.uint8)
    frontier = Frontier(rows)

    def steps_to(column_bytes):
        return sum(1 for _ in iter(lambda: frontier.advance(column_bytes, 1), False))

    assert [steps_to(each) for each in (0, HUGE_PAGE_BYTES, 0, 2**40)] == [3, 3, 0, 3]
    assert rows.eq(7).all()
