"""Fixed batch sizes, as any accelerator uses them, with NumPy standing in for the device."""

import numpy as np
import pytest

from framequeue.backends.fixed_sizes import BucketedForward, Buckets, forward_parts, pad_into

ROWS = np.arange(1, 201).reshape(100, 2)


class Negating(BucketedForward):
    def __init__(self, buckets, most=100):
        super().__init__(buckets)
        self.most, self.ran = most, []

    def _run(self, rows):
        results = []
        for taken, size in self.buckets.passes(len(rows)):
            if size > self.most:
                raise MemoryError
            pad_into(batch := np.zeros((size, 2), int), rows[taken])
            self.ran.append(batch)
            results.append(-batch[: taken.stop - taken.start])
        return np.concatenate(results)


@pytest.mark.parametrize(
    ("largest", "sizes"),
    [(1, (1,)), (5, (1, 2, 3, 4, 5)), (12, (1, 2, 3, 4, 6, 8, 12)), (13, (1, 2, 3, 4, 6, 8, 12, 13))],
)
def test_the_sizes(largest, sizes):
    assert Buckets.up_to(largest).sizes == sizes


def test_less_than_a_third_of_a_pass_is_padding():
    for count in range(1, 129):
        [(taken, size)] = Buckets.up_to(128).passes(count)
        assert taken == slice(0, count) and size * 2 / 3 < count <= size


@pytest.mark.parametrize(("count", "sizes"), [(1, [1]), (2, [4]), (16, [16]), (17, [16, 1]), (37, [16, 16, 16])])
def test_rows_go_in_the_smallest_buckets_that_hold_them(count, sizes):
    forward = Negating(Buckets((16, 1, 4)))
    assert np.array_equal(forward(ROWS[:count]), -ROWS[:count])
    assert [len(batch) for batch in forward.ran] == sizes
    assert forward.ran[-1][-1].tolist() == ROWS[count - 1].tolist()


@pytest.mark.parametrize("rows", [np.ones((2, 1), np.uint8), np.ones((2, 2), np.float32)], ids=["shape", "type"])
def test_rows_unlike_the_samples_are_not_bent_to_fit(rows):
    with pytest.raises((ValueError, TypeError)):
        pad_into(np.zeros((4, 2), np.uint8), rows)


def test_out_of_memory_halves_the_passes_for_good():
    forward = Negating(Buckets.up_to(32), most=9)
    assert np.array_equal(forward(ROWS), -ROWS)
    assert forward.buckets.largest == 8


def test_out_of_memory_with_one_row_is_an_error():
    with pytest.raises(MemoryError):
        Negating(Buckets.up_to(4), most=0)(ROWS)


@pytest.mark.parametrize("forward", [Negating(Buckets.up_to(8)), np.negative], ids=["bucketed", "plain"])
def test_parts_run_as_if_joined(forward):
    assert np.array_equal(forward_parts(forward, [ROWS[:1], ROWS[1:30], ROWS[30:]]), -ROWS)
