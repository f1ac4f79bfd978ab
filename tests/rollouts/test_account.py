import json
import pickle
import random

import numpy as np
import pytest

from rollpool.client.results import Sequence, Span
from rollpool.client.rollouts import Batch, Group, Prompt, Turn, state
from rollpool.client.rollouts.account import Account
from rollpool.client.rollouts.draws import KEPT, Verdict, default_verdict
from rollpool.client.rollouts.selection import Selection
from rollpool.common.errors import RollpoolError
from rollpool.common.seeds import derive_seed


def piece(tokens, finish_reason="cancelled", revision="r1", top=False):
    ids = np.array(tokens, np.int64)
    logprobs = -ids.astype(np.float32)
    spans = [Span(revision, 0, len(ids))] if len(ids) else []
    tops = (ids[:, None], logprobs[:, None]) if top and len(ids) else ()
    return Sequence(0, ids, logprobs, finish_reason, None, spans, *tops)


def new_account(**changes):
    settings = {"n": 1, "seed": 0, "partial": True, "episodes": False, "max_staleness": 1}
    return Account(**settings | {"job_uid": "uid"} | changes)


def begin(account, revision, listed, rewinds=0):
    account.observe(listed, rewinds)
    return account.begin(revision)


def carrying(revision, listed, finish_reason="cancelled", **changes):
    """An account that carries three tokens of `revision`."""
    account = new_account(**changes)
    begin(account, revision, listed)
    draw = account.draw(Prompt([7]))
    draw.extend(0, piece([1, 2, 3], finish_reason), 100)
    draw.made_by.add(revision)
    account.generated_tokens += 3
    account.settle([], "r", 0.0, True)
    return account


def saved_and_loaded(account, like, terms="terms"):
    plain = json.loads(json.dumps(state.dump(account, "terms", 0)))
    prompts = {number: draw.prompt for number, draw in account.open.items()}
    return state.restore(state.parse(plain), like, terms, prompts)


@pytest.mark.parametrize(
    ("rewards", "outcome"),
    [
        ([0.95] * 8, "filtered"),
        ([0.0] + [0.95] * 7, "kept"),
        ([0.0] * 8, "filtered"),
        ([0.1 + 0.2, 0.3], "filtered"),
        ([1e-6, 2e-6], "kept"),
    ],
)
def test_the_default_filter_keeps_a_group_whose_rewards_differ(rewards, outcome):
    assert default_verdict(rewards).outcome == outcome


def test_a_sample_interrupted_at_60_and_90_gets_the_rest_of_its_budget():
    draw, sampling = new_account().draw(Prompt([7, 8])), {"max_tokens": 100, "min_tokens": 70}
    draw.extend(0, piece(range(60), top=True), 100)
    assert draw.continuation(0, sampling) == (
        [7, 8, *range(60)],
        {"n": 1, "continued_tokens": 60, "max_tokens": 40, "min_tokens": 10},
    )
    draw.extend(0, piece([], top=True), 100)
    draw.extend(0, piece(range(60, 90), revision="r2", top=True), 100)
    _, arguments = draw.continuation(0, sampling)
    assert (arguments["max_tokens"], arguments["min_tokens"]) == (10, 0)
    draw.extend(0, piece(range(90, 100), "length", "r2", top=True), 100)

    [turn] = draw.members[0].turns
    assert turn.sequence.token_ids.tolist() == [*range(100)]
    assert np.array_equal(turn.sequence.logprobs, -turn.sequence.token_ids)
    assert np.array_equal(turn.sequence.top_token_ids[:, 0], turn.sequence.token_ids)
    assert turn.sequence.spans == [Span("r1", 0, 60), Span("r2", 60, 100)]
    assert draw.members[0].sampled


def test_a_sample_interrupted_exactly_at_its_limit_is_finished():
    draw = new_account().draw(Prompt([7]))
    draw.extend(0, piece(range(100)), 100)
    assert draw.members[0].turns[0].sequence.finish_reason == "length"


@pytest.mark.parametrize(
    ("revision", "listed", "rewinds", "max_staleness", "tokens"),
    [
        pytest.param(5, [0, 4, 5, 6], 0, 0, 3, id="the same revision"),
        pytest.param(6, [0, 4, 5, 6], 0, 0, 0, id="too stale"),
        pytest.param(7, [0, 5, 6, 7], 0, 2, 3, id="just fresh enough"),
        pytest.param(4, [0, 4, 5, 6], 0, 9, 0, id="an older revision"),
        pytest.param(7, [0, 4, 7], 1, 9, 0, id="rewound away"),
        pytest.param(7, [0, 5, 7], 1, 9, 3, id="rewound to"),
        pytest.param(8, [0, 8], 0, 9, 3, id="retired"),
        pytest.param(8, [0, 8], None, 9, 0, id="gone, and nothing shows how"),
    ],
)
def test_carried_tokens_are_used_only_if_fresh_and_never_rewound(
    revision, listed, rewinds, max_staleness, tokens
):
    account = carrying(5, [0, 4, 5, 6], max_staleness=max_staleness)
    [draw] = begin(account, revision, listed, rewinds)
    assert draw.tokens == tokens
    assert account.settle([], "r", 0.0, True).report.wasted_tokens == 3 - tokens


@pytest.mark.parametrize(
    ("finish_reason", "revision", "tokens"), [("cancelled", 1, 0), ("stop", 1, 3), ("stop", 2, 0)]
)
def test_without_partial_only_a_finished_group_is_carried_and_only_while_fresh(
    finish_reason, revision, tokens
):
    account = carrying(1, [0, 1], finish_reason, partial=False, max_staleness=0)
    assert begin(account, revision, [0, 1, 2])[0].tokens == tokens


def test_no_token_outlives_a_resume_even_if_its_revision_is_still_listed():
    for resumes, tokens in ((0, 3), (1, 0)):
        account = saved_and_loaded(carrying(1, [0, 1]), new_account())
        account.observe([0, 1], 1)
        assert [draw.tokens for draw in account.begin(1, resumes)] == [tokens]
        assert saved_and_loaded(account, new_account()).resumes == resumes


def test_a_state_of_version_2_that_has_no_revision_names_keeps_its_tokens():
    plain = state.dump(carrying(1, [0, 1]), "terms", 0)
    del plain["numbers"]
    account = state.restore(state.parse(plain), new_account(), "terms", {0: Prompt([7])})
    assert (plain["version"], begin(account, 1, [0, 1])[0].tokens) == (2, 3)


def test_a_state_keeps_tokens_only_for_the_same_job_and_terms():
    account = carrying(1, [0, 1], seed=5)
    same = saved_and_loaded(account, new_account())
    assert (same.seed, same.position) == (5, 1)
    sequence = begin(same, 1, [0, 1])[0].members[0].turns[0].sequence
    assert (sequence.logprobs.tolist(), sequence.spans) == ([-1, -2, -3], [Span("r1", 0, 3)])
    for other in (
        saved_and_loaded(account, new_account(job_uid="another")),
        saved_and_loaded(account, new_account(), terms="hotter"),
    ):
        assert [(draw.number, draw.tokens) for draw in begin(other, 1, [0, 1])] == [(0, 0)]


@pytest.mark.parametrize(
    ("change", "message"),
    [({"version": 3}, "version 3"), ({"position": "x"}, "position"), ({"position": 0}, "beyond")],
)
def test_a_damaged_or_newer_state_is_refused(change, message):
    with pytest.raises(RollpoolError, match=message):
        state.parse(state.dump(carrying(1, [0, 1]), "terms", 0) | change)


def test_every_draw_member_and_turn_has_its_own_seed():
    paths = [
        (r, d, m, t) for r in range(3) for d in range(12) for m in range(12) for t in range(12)
    ]
    seeds = {derive_seed(*path) for path in paths}
    assert len(seeds) == len(paths)
    assert 0 <= min(seeds) < max(seeds) < 2**63


@pytest.mark.parametrize("seed", range(40))
def test_reports_count_every_prompt_and_token_once_through_interrupts_and_restarts(seed):
    rng = random.Random(seed)
    settings = {"n": 2, "partial": rng.random() < 0.5, "max_staleness": rng.randint(0, 2)}
    account, reports, taken, made = new_account(**settings), [], [], 0
    verdicts = [KEPT, KEPT, Verdict("filtered", "why"), Verdict("failed", "why", "how")]

    def sample(draw, revision, finish_reason):
        nonlocal made
        for index, member in enumerate(draw.members):
            if not member.sampled:
                tokens = [revision] * rng.randint(1, 5)
                draw.extend(index, piece(tokens, finish_reason, f"r{revision}"), None)
                draw.made_by.add(revision)
                account.generated_tokens += len(tokens)
                made += len(tokens)

    for revision in range(12):
        carried, running = begin(account, revision, range(revision + 1)), []
        selection = Selection(4, rng.choice([None, 1, 5]), rng.random() < 0.5, 99, account.history)
        while not selection.full and rng.random() > 0.05:
            for _ in range(selection.wanted()):
                running.append(carried.pop(0) if carried else account.draw(Prompt([1])))
                selection.launch(running[-1].number)
            draw = running.pop(rng.randrange(len(running)))
            sample(draw, revision, "stop")
            for member in draw.members:
                member.score = {"reward": 1.0}
            draw.verdict = rng.choice(verdicts)
            selection.judge(draw.number, draw.verdict is KEPT)
        for draw in running:
            sample(draw, revision, "cancelled")
        if selection.full or revision == 11:
            batch = account.settle(selection.used(), "r", 0.0, True)
            reports.append(batch.report)
            taken += [group.draw for group in batch.groups]
            for sequence in (s for group in batch.groups for s in group.sequences):
                assert sequence.finish_reason == "stop"
                assert sequence.token_ids.min() >= revision - settings["max_staleness"]
        if rng.random() < 0.5:
            account = saved_and_loaded(account, new_account(**settings))

    def total(*fields):
        return sum(getattr(report, field) for report in reports for field in fields)

    assert len(set(taken)) == len(taken) == total("kept")
    assert total("drawn") == account.position
    assert total("kept", "filtered", "failed") + reports[-1].carried_over == account.position
    placed = total("kept_tokens", "filtered_tokens", "failed_tokens", "wasted_tokens")
    assert placed + reports[-1].carried_over_tokens == made
    assert all(report.wasted_tokens >= 0 for report in reports)


def test_arrays_have_each_sampled_token_once_after_what_it_was_given():
    extending = [Turn([1], piece([2, 3])), Turn([1, 2, 3, 9], piece([4], revision="r2"))]
    rewriting = [Turn([1], piece([5])), Turn([8], piece([6]))]
    group = Group(Prompt([1]), 0, [extending, rewriting], [1.0, 0.5])
    report = new_account().settle([], "r1", 0.0, True).report
    batch = Batch([group], "r3", report, {"r1": 2, "r2": 1})
    arrays = pickle.loads(pickle.dumps(batch)).arrays(pad_token_id=99)
    assert {name: array.tolist() for name, array in arrays.items()} == {
        "token_ids": [[1, 2, 3, 9, 4], [1, 5, 99, 99, 99], [8, 6, 99, 99, 99]],
        "logprobs": [[0, -2, -3, 0, -4], [0, -5, 0, 0, 0], [0, -6, 0, 0, 0]],
        "staleness": [[0, 2, 2, 0, 1], [0, 2, 0, 0, 0], [0, 2, 0, 0, 0]],
        "attention_mask": [[1, 1, 1, 1, 1], [1, 1, 0, 0, 0], [1, 1, 0, 0, 0]],
        "loss_mask": [[0, 1, 1, 0, 1], [0, 1, 0, 0, 0], [0, 1, 0, 0, 0]],
        "rewards": [1.0, 0.5, 0.5],
        "group_index": [0, 0, 0],
        "member_index": [0, 1, 1],
        "row_weights": [1, 0.5, 0.5],
    }
    assert Batch([], "r1", report).arrays()["token_ids"].shape == (0, 0)


def test_conversations_that_take_turns_get_a_row_each_and_a_fork_gets_another():
    turns = [
        Turn([1], piece([2])),
        Turn([7], piece([8])),
        Turn([1, 2, 9], piece([3])),
        Turn([7, 8], piece([5])),
        Turn([1, 2, 9], piece([4])),
    ]
    report = new_account().settle([], "r1", 0.0, True).report
    arrays = Batch([Group(Prompt(), 0, [turns], [1.0])], "r1", report).arrays()
    assert arrays["token_ids"].tolist() == [[1, 2, 9, 3], [7, 8, 5, 0], [1, 2, 9, 4]]
    assert arrays["loss_mask"].tolist() == [[0, 1, 0, 1], [0, 1, 1, 0], [0, 0, 0, 1]]
