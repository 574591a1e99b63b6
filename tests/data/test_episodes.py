import zlib

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare
from torch.utils.data import DataLoader, TensorDataset

from hypermix_fast import EpisodeSampler, InputError
from hypermix_fast.data.episodes import distinct


def draw(labels, count, seed=0, **options):
    return EpisodeSampler(labels, **options).sample(count, np.random.default_rng(seed))


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    seed=st.integers(0, 99),
    ways=st.integers(2, 6),
    shots=st.sampled_from([2, 4, 10]),
    unknown_classes=st.sampled_from([0, 2]),
    noise=st.sampled_from([0, 0.5]),
    outliers=st.sampled_from(["novel", "ine-ooe", "ine-ine"]),
)
def test_episodes_are_what_they_claim(seed, ways, shots, unknown_classes, noise, outliers):
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.repeat(np.arange(15) * 3 + 7, rng.integers(20, 90, 15)))
    options = {"unknown_classes": unknown_classes, "noise": noise, "outliers": outliers}
    episodes = draw(labels, 20, seed, n_way=ways, n_shot=shots, n_unknown=6, **options)
    for support, known, unknown, partner in zip(*episodes.parts(), strict=True):
        everything = [*support.ravel(), *known.ravel(), *unknown, *partner]
        assert len(set(everything)) == len(everything)
        classes = labels[known[:, 0]]
        assert len(set(classes)) == ways
        assert (labels[known] == classes[:, None]).all()
        wrong = labels[support] != classes[:, None]
        assert (wrong.sum(1) == noise * shots).all()
        intruders = set(labels[support][wrong])
        assert len(intruders) == (ways if noise else 0) and intruders.isdisjoint(classes)
        assert len(unknown) == 6 and (np.isin(labels[unknown], classes) == (outliers == "ine-ine")).all()
        if outliers != "novel":
            assert np.isin(labels[partner], classes).all() and (labels[partner] != labels[unknown]).all()
        elif unknown_classes:
            assert np.unique(labels[unknown], return_counts=True)[1].tolist() == [3, 3]


@pytest.mark.parametrize(("size", "count"), [(4, 3), (9, 2), (12, 3)])
def test_every_ordered_choice_is_equally_likely(size, count):
    picks = distinct(np.random.default_rng(0), np.full(60_000, size), count)
    counts = np.unique(picks @ size ** np.arange(count), return_counts=True)[1]
    assert len(counts) == np.prod(range(size - count + 1, size + 1))
    assert chisquare(counts).pvalue > 1e-3


def test_every_image_is_equally_likely_in_each_role():
    episodes = draw(np.arange(8).repeat(30), 5000)
    for part in (episodes.support, episodes.known, episodes.unknown):
        assert chisquare(np.bincount(part.ravel(), minlength=240)).pvalue > 1e-3


def test_a_longer_run_starts_with_the_same_episodes():
    sampler = EpisodeSampler(np.arange(8).repeat(30))

    def run(count, seed=0):
        return np.concatenate([block.support for block in sampler.blocks(count, seed)])

    long = run(7000)
    assert len(np.unique(long, axis=0)) == 7000
    np.testing.assert_array_equal(run(10), long[:10])
    assert (run(10, seed=1) != long[:10]).any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_shot": 19}, "class 'c' has 20 images.* need 21"),
        ({"n_way": 6}, "there are 6, and 6 ways plus 1"),
        ({"unknown_classes": 5}, "need 10"),
        ({"n_unknown": 25}, "may hold only 20"),
        ({"n_way": 1}, "ways must be between 2 and"),
        ({"n_shot": 0}, "shots must be at least 1"),
        ({"noise": 0.05}, "would replace 0 of"),
        ({"noise": float("nan")}, "noise must be between"),
    ],
)
def test_what_cannot_be_drawn_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        EpisodeSampler(np.arange(6).repeat([30, 30, 20, 30, 30, 30]), class_names="abcdef", **options)


@pytest.mark.parametrize("workers", [0, 1])
def test_the_sampler_is_a_batch_sampler(workers):
    labels = torch.arange(8).repeat(12)

    def epochs():
        sampler = EpisodeSampler(labels, n_way=3, n_shot=2, n_query=1, n_unknown=4, episodes=5, seed=1)
        data = TensorDataset(torch.arange(96), labels)
        loader = DataLoader(data, batch_sampler=sampler, num_workers=workers)
        assert len(loader) == 5
        return np.array([[torch.stack(batch).tolist() for batch in loader] for _ in range(2)])

    first, second = both = epochs()
    assert first.shape == (5, 2, 13) and (first != second).any() and (both == epochs()).all()
    for rows, classes in first:
        assert len(set(rows)) == 13
        assert (classes[:6] == classes[6:9].repeat(2)).all() and not set(classes[:9]) & set(classes[9:])


def test_many_cores_draw_the_same_episodes(monkeypatch):
    def drawn(cores):
        monkeypatch.setattr("hypermix_fast.data.episodes.count_cores", lambda: cores)
        blocks = EpisodeSampler(np.arange(20).repeat(100)).blocks(20_000, seed=3)
        return np.concatenate([block.flat() for block in blocks])

    assert (drawn(8) == drawn(1)).all()


def test_a_seed_keeps_its_episodes_from_version_to_version():
    """Published figures and saved reports rely on it. The checksums are from commit d4c25f4."""
    labels = np.random.default_rng(0).permutation(np.arange(20).repeat(600))
    samplers = (
        EpisodeSampler(labels, outliers=outliers, unknown_classes=classes)
        for outliers in ("ine-ooe", "ine-ine")
        for classes in (0, 5)
    )
    found = [zlib.crc32(next(sampler.blocks(99)).flat().tobytes()) for sampler in samplers]
    assert found == [48195268, 524053625, 805570299, 3650375827]
