import random

import pytest

from rollpool.client.rollouts.selection import GroupHistory, Selection

AUTO = None


def launch(selection):
    count = selection.wanted()
    for _ in range(count):
        selection.launch(len(selection.launched))
    return count


def started(groups, refill, *, ordered=True, max_draws=1000, history=None):
    selection = Selection(groups, refill, ordered, max_draws, history or GroupHistory())
    launch(selection)
    return selection


def play(selection, is_kept, rng):
    """Finishes the running draws in a random order until the batch is full or stuck."""
    judged = set()
    while not selection.full and selection.running:
        draw = rng.choice([draw for draw in selection.launched if draw not in judged])
        judged.add(draw)
        selection.judge(draw, is_kept(draw))
        launch(selection)
    return selection.used()


@pytest.mark.parametrize(
    ("refill", "launches"),
    [
        (1, [1, 1, 1, 1]),
        (0.5, [1, 1, 1, 1]),
        (3, [3, 0, 0, 3]),
        (8, [8, 0, 0, 0]),
        (20, [20, 0, 0, 0]),
    ],
)
def test_rejections_launch_in_steps_of_refill(refill, launches):
    selection = started(8, refill)
    assert len(selection.launched) == 8
    seen = []
    for draw in range(4):
        selection.judge(draw, False)
        seen.append(launch(selection))
    assert seen == launches


def test_auto_launches_no_spare_while_every_group_is_kept():
    selection = started(8, AUTO)
    assert play(selection, lambda draw: True, random.Random(0)) == selection.launched == [*range(8)]


def test_auto_starts_with_what_is_missing_over_the_keep_rate():
    assert 128 <= len(started(64, AUTO, history=GroupHistory(kept=50, judged=100)).launched) <= 144


def test_auto_is_bounded_when_nothing_was_kept():
    assert len(started(64, AUTO, history=GroupHistory(kept=0, judged=900)).launched) < 64 * 12


def test_ordered_waits_for_a_slow_group_and_first_does_not():
    ordered, first = started(2, 2), started(2, 2, ordered=False)
    for selection in (ordered, first):
        selection.judge(1, False)
        launch(selection)
        selection.judge(3, True)
        selection.judge(2, True)
    assert first.full
    assert first.used() == [1, 2, 3]
    assert not ordered.full
    assert ordered.wanted() == 0
    ordered.judge(0, True)
    assert ordered.used() == [0, 1, 2]


def test_a_batch_cut_short_gives_what_was_judged_and_never_too_many():
    selection = started(2, 4)
    selection.judge(1, False)
    launch(selection)
    for draw in (2, 3, 4):
        selection.judge(draw, True)
    assert selection.used() == [1, 2, 3]


@pytest.mark.parametrize("refill", [AUTO, 1, 7])
def test_rejecting_everything_stops_at_the_budget(refill):
    selection = started(4, refill, max_draws=30)
    assert play(selection, lambda draw: False, random.Random(0)) == [*range(30)]
    assert not selection.full


def test_draw_order_gives_the_first_kept_draws_whatever_the_refill_and_timing():
    for seed in range(200):
        rng = random.Random(seed)
        groups, rate = rng.randint(1, 12), rng.uniform(0.2, 1)
        kept = [rng.random() < rate for _ in range(1000)]
        last = [draw for draw, is_kept in enumerate(kept) if is_kept][groups - 1]
        for refill in (AUTO, 1, rng.randint(2, 20)):
            used = play(started(groups, refill), kept.__getitem__, rng)
            assert used == [*range(last + 1)], (seed, refill)


def test_first_to_finish_gives_exactly_the_wanted_number():
    for seed in range(100):
        rng = random.Random(seed)
        groups, kept = rng.randint(1, 12), [rng.random() < 0.5 for _ in range(1000)]
        selection = started(groups, rng.choice([AUTO, 1, 9]), ordered=False)
        assert sum(kept[draw] for draw in play(selection, kept.__getitem__, rng)) == groups, seed
