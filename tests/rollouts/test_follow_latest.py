from concurrent.futures import ThreadPoolExecutor

import pytest

from rollpool.engine.sim.tokens import made_by
from rollpool.engine.sim.weights import fingerprint
from tests.support.engines import start_engine
from tests.support.models import adapter, checkpoint, micro_model
from tests.support.rollouts import by_index, numbered, pieces, sequences
from tests.support.stack import start_stack
from tests.support.waiting import wait_until

MODEL = micro_model()
PROMPT = [5, 6, 1]
LONG = {"max_tokens": 100, "ignore_eos": True}


@pytest.fixture(scope="module", params=["lora", "full"])
def pool(request, tmp_path_factory):
    """A job alone on one engine, and a function that publishes and gives the new fingerprint."""
    tuning, seeds = request.param, iter(range(1, 100))
    with (
        start_engine("sim", MODEL, "--sim-instant", "--enable-lora", "--max-loras", "4") as engine,
        start_stack(tmp_path_factory.mktemp(tuning), engine_urls=[engine.url]) as stack,
    ):
        job = stack.client().create_job("job", base_model=MODEL, tuning=tuning)
        weights = {}

        def publish():
            seed = next(seeds)
            folder = adapter(MODEL, seed) if tuning == "lora" else checkpoint(MODEL, seed)
            weights[f"r{seed}"] = (
                fingerprint(MODEL, folder) if tuning == "lora" else fingerprint(folder)
            )
            job.publish(f"r{seed}", folder)
            return f"r{seed}"

        def revisions_behind(prompt, sequence):
            for revision, *piece in pieces(prompt, sequence):
                assert all(made_by(weights[revision], *piece))
            return [span.revision for span in sequence.spans]

        yield job, engine, publish, revisions_behind


def stalled_midway(engine, count, start):
    """The next `count` sequences stop at 40 tokens, and would never end where they are."""
    target = engine.stats()["generated_tokens"] + 40 * count
    engine.faults(stall={"count": count, "after_tokens": 40})
    started = start()
    wait_until(lambda: engine.stats()["generated_tokens"] == target)
    return started


def test_a_follower_moves_to_new_weights_and_does_not_hold_up_the_switch(pool):
    job, engine, publish, revisions_behind = pool
    old = publish()
    follower = stalled_midway(
        engine, 2, lambda: job.sample(PROMPT, n=2, follow_latest=True, **LONG)
    )
    new = publish()
    assert revisions_behind(PROMPT, job.sample(PROMPT).result(20).sequences[0]) == [new]
    for sequence in follower.result(20).sequences:
        assert revisions_behind(PROMPT, sequence) == [old, new]
        assert len(sequence.token_ids) == 100


def test_any_other_request_stays_on_its_revision(pool):
    job, engine, publish, revisions_behind = pool
    old = publish()
    pinned = stalled_midway(engine, 1, lambda: job.sample(PROMPT, **LONG))
    new = publish()
    later = job.sample(PROMPT)
    wait_until(lambda: later.done() or job.info().pending_requests == 2)
    engine.faults()
    assert revisions_behind(PROMPT, pinned.result(20).sequences[0]) == [old]
    assert revisions_behind(PROMPT, later.result(20).sequences[0]) == [new]


def test_a_batch_of_followers_has_a_span_for_each_revision(pool):
    job, engine, publish, revisions_behind = pool
    old = publish()
    rollouts = job.rollouts(numbered(), n=2, reward=by_index, follow_latest=True, **LONG)
    with ThreadPoolExecutor() as threads:
        coming = stalled_midway(
            engine, 2, lambda: threads.submit(rollouts.next_batch, 1, timeout=20)
        )
        new = publish()
    batch = coming.result()
    assert batch.revision == old
    for sequence in sequences(batch):
        assert revisions_behind(batch.groups[0].prompt.token_ids, sequence) == [old, new]
