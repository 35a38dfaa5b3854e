"""Windows, epochs, mixing, and the share of a step that each process takes."""

from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from common import vocabulary
from common.batching import micro_batches, mixed, shuffled
from common.console import UserError
from common.parallel import World
from common.sources import Source, Span
from dataset import Mixture, Windows, spread
from model import IGNORE

CPU = torch.device("cpu")
BYTES = vocabulary.train_bpe([], 259)


@pytest.fixture(scope="module")
def span(tmp_path_factory):
    """Runs of a file in which each token is its own position."""
    path = tmp_path_factory.mktemp("tokens") / "a.bin"
    np.arange(300, dtype="<u2").tofile(path)
    return lambda start, stop: Span(path, np.dtype("<u2"), start, stop)


def starts(mixture, positions):
    return [int(row[0]) for row in mixture.read(positions)]


@given(st.integers(1, 300), st.integers(0, 5), st.integers(0, 9))
def test_every_epoch_is_a_permutation(count, epoch, seed):
    assert sorted(shuffled(epoch * count + i, count, seed) for i in range(count)) == list(range(count))


def test_an_epoch_covers_each_window_of_each_file_once_in_a_new_order(span):
    sources = [Source("a", train=[span(0, 101), span(101, 103), span(150, 254)])]
    windows = [*range(0, 100, 4), *range(150, 250, 4)]
    orders = [starts(Mixture(sources, BYTES, 4, seed), range(at, at + 50)) for seed in (0, 1) for at in (0, 50)]
    shifted = [*range(2, 96, 4), 96, *range(152, 250, 4)]  # by 0.618 of a window, but not past a file's end
    assert list(map(sorted, orders)) == [windows, shifted] * 2
    assert len({tuple(np.argsort(order)) for order in [*orders, windows]}) == 5
    assert starts(Mixture(sources, BYTES, 4, None), range(100)) == windows * 2


@given(st.lists(st.floats(0.01, 100), min_size=1, max_size=4), st.integers(1, 200))
def test_sources_keep_their_proportions_and_skip_no_example(weights, length):
    counts = Counter()
    for position in range(length):
        source, place = mixed(position, weights)
        assert place == counts[source]
        counts[source] += 1
    for source, weight in enumerate(weights):
        assert counts[source] == pytest.approx(length * weight / sum(weights), abs=len(weights))


def test_a_small_source_repeats_to_keep_its_weight(span):
    mixture = Mixture([Source("a", 3.0, [span(0, 9)]), Source("b", 1.0, [span(100, 141)])], BYTES, 4, 0)
    counts = Counter(start if start >= 100 else start // 4 for start in starts(mixture, range(40)))
    assert counts == {0: 15, 1: 15} | dict.fromkeys(range(100, 140, 4), 1)


def test_cut_windows_keep_every_input_with_its_target(span):
    mixture, world = Mixture([Source("a", train=[span(0, 99)])], BYTES, 8, 0), World(torch.device("cpu"))
    (whole,), (cut,) = (mixture.batches(range(3), None, world, cuts) for cuts in (1, 4))
    assert cut.inputs.tolist() == whole.inputs.reshape(12, 2).tolist() and cut.weight == whole.weight
    assert cut.targets.tolist() == whole.targets.reshape(12, 2).tolist()


@given(st.integers(1, 70), st.integers(1, 8), st.none() | st.integers(1, 9))
def test_micro_batches_share_out_each_example_once(count, size, limit):
    shares = [micro_batches(range(count), rank, size, limit) for rank in range(size)]
    pieces = [piece for share in shares for piece in share]
    assert sorted(example for piece in pieces for example in piece) == list(range(count))
    assert len(set(map(len, shares))) == 1
    assert max(map(len, pieces)) <= (limit or count)


@given(st.integers(1, 9), st.integers(1, 4), st.none() | st.integers(1, 4))
def test_a_step_has_the_same_targets_on_any_hardware(span, batch_size, size, limit):
    mixture = Mixture([Source("a", train=[span(0, 250)])], BYTES, 4, 0)
    (whole,) = mixture.batches(range(2 * batch_size, 3 * batch_size), None, World(CPU))
    assert torch.equal(whole.targets, whole.inputs + 1)
    worlds = [World(CPU, rank=rank, size=size) for rank in range(size)]
    batches = [
        batch for world in worlds for batch in mixture.batches(range(2 * batch_size, 3 * batch_size), limit, world)
    ]
    rows = [row for batch in batches if batch.weight for row in batch.targets.tolist()]
    assert sorted(rows) == sorted(whole.targets.tolist())
    assert sum(batch.weight for batch in batches) == batch_size * 4


@given(st.integers(2, 60), st.integers(1, 9), st.integers(1, 3))
def test_validation_scores_every_token_but_the_first_once(span, length, seq_len, size):
    windows = Windows([span(0, length)], seq_len, BYTES, tails=True)
    batches = [batch for rank in range(size) for batch in spread(windows, World(CPU, rank=rank, size=size), 2, 0)]
    targets = torch.cat([batch.targets[batch.targets != IGNORE] for batch in batches])
    assert sorted(targets.tolist()) == list(range(1, length))


def test_a_corpus_shorter_than_a_window_is_told_with_both_sizes(span):
    with pytest.raises(UserError, match="has 16 training tokens.*seq_len=16 needs 17"):
        Mixture([Source("a", train=[span(0, 16)])], BYTES, 16, 0)


def test_an_id_outside_the_vocabulary_is_refused_when_it_is_read(span):
    with pytest.raises(UserError, match="a.bin holds the id 260"):
        Windows([span(0, 300)], 10, BYTES).read([25])


def test_resident_memory_stays_flat_while_a_file_is_read(tmp_path):
    process, path, size = pytest.importorskip("psutil").Process(), tmp_path / "a.bin", 2**26
    with path.open("wb") as file:
        file.truncate(size)
    windows = Windows([Span(path, np.dtype("<u2"), 0, size // 2)], 2**14, BYTES)
    before = process.memory_info().rss
    for index in range(len(windows)):
        windows.read([index])
    assert process.memory_info().rss - before < size / 4
