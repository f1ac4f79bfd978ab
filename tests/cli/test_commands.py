"""`status`, `job`, `store`, `sample` and `publish` against the real services."""

import json
import re
import shutil

import click
import pytest
from click.testing import CliRunner

from rollpool.cli import text
from rollpool.cli.main import rollpool
from rollpool.cli.snapshot import StatusSnapshot
from rollpool.cli.status import render
from rollpool.cli.tokenizer import load_tokenizer
from rollpool.pool_manager.weights.owners import Owners
from rollpool.pool_manager.weights.store import WeightsStore
from rollpool.v1.resources_pb2 import Pool
from tests.support.models import adapter, micro_model, tiny_model
from tests.support.waiting import wait_until

JOB = "[bold]a job[/nothing] :smile:\x1b[2J"


@pytest.fixture(scope="module")
def job(stack):
    job = stack.client().create_job(JOB, micro_model(), "lora")
    job.wait_ready(timeout=60)
    return job


@pytest.fixture
def run(stack):
    def run(*arguments, **env):
        env["ROLLPOOL_POOL_MANAGER"] = stack.address
        return CliRunner().invoke(rollpool, list(map(str, arguments)), env=env)

    return run


def test_sample_prints_what_the_client_gets(run, job):
    result = job.sample([20, 21, 22], n=2, max_tokens=5, seed=0, ignore_eos=True).result(20)
    expected = [sequence.token_ids.tolist() for sequence in result.sequences]
    arguments = ("sample", JOB, "20,21", "22", "-n", 2, "--seed", 0, "--ignore-eos")
    lines = run(*arguments, "--max-tokens", 5).stdout.splitlines()
    assert [list(map(int, line.split())) for line in lines] == expected
    printed = json.loads(run(*arguments, "--json", ROLLPOOL_MAX_TOKENS="5").stdout)
    assert [sequence["token_ids"] for sequence in printed["sequences"]] == expected
    assert printed["sequences"][0]["logprobs"] == result.sequences[0].logprobs.tolist()


def test_status_shows_a_published_revision_and_keeps_names_as_text(run, job):
    assert "Published [red]" in run("publish", JOB, "[red]", adapter(micro_model(), 1)).stdout
    shown = run("status").stdout
    assert r"[bold]a job[/nothing] :smile:\x1b[2J" in shown
    assert "base, [red]" in shown
    assert "ready" in shown
    (listed,) = json.loads(run("status", "--json").stdout)["jobs"]
    assert listed["job_id"] == JOB
    assert [revision["name"] for revision in listed["revisions"]] == ["base", "[red]"]


def test_a_job_is_listed_shown_and_deleted(run, stack, job):
    other = stack.client().create_job("other", micro_model(), "lora")
    other.publish("best", adapter(micro_model(), 1), keep=True)

    assert r"[bold]a job[/nothing] :smile:\x1b[2J" in run("job", "list").stdout
    assert r"[bold]a job[/nothing] :smile:\x1b[2J" in run("job", "show", JOB).stdout
    assert re.search(r"best +1 .* kept", run("job", "show", "other").stdout)
    assert json.loads(run("job", "show", "other", "--json").stdout)["latest_revision"] == "best"
    shown = json.loads(run("status", "--job", "other", "--json").stdout)
    assert [each["job_id"] for each in shown["jobs"]] == ["other"]
    assert [each["pool_id"] for each in shown["pools"]] == [other.pool_id]

    assert run("job", "delete", "other").stdout == "Deleted job other\n"
    assert [each["job_id"] for each in json.loads(run("job", "list", "--json").stdout)] == [JOB]
    assert "was deleted" in run("status", "--job", "other").stderr


@pytest.mark.parametrize(("share", "warned"), [(0.6, False), (0.97, True)])
def test_status_says_when_a_reader_cannot_feed_its_pool(capsys, share, warned):
    pool = Pool(backlog={"reader": "d:1", "reader_cpu_share": share})

    text.show(*render(StatusSnapshot([pool], [], None, {})))

    assert ("cannot feed it: dispatcher d:1 is using 97%" in capsys.readouterr().out) == warned


def test_status_shows_cache_hits_conversations_and_restarts(capsys):
    load = {"cache_query_tokens": 400, "cache_hit_tokens": 300}
    replica = {"replica_id": "p-1", "pool_id": "p", "load": load, "restart_reason": "it is [b]"}
    backlog = {"reader": "d", "resident_conversations": 12, "waiting_conversations": 5}

    text.show(*render(StatusSnapshot([Pool(replicas=[replica], backlog=backlog)], [], None, {})))

    shown = capsys.readouterr().out
    assert "75%" in shown
    assert "12 conversations are resident, and 5 wait for room" in shown
    assert "1 restarts its engine for each revision: it is [b]" in shown


def test_anothers_weights_are_shown_and_then_adopted_or_cleared(run, stack, job):
    def listed():
        return {each["digest"] for each in json.loads(run("store", "list", "--json").stdout)}

    used, unused = job.publish("shared", adapter(micro_model(), 2)).digest, "0" * 64
    shutil.copytree(stack.weights_dir / used, stack.weights_dir / unused)
    theirs = Owners(WeightsStore(stack.weights_dir), "another")
    theirs.mark(used, "their job", "shared")
    theirs.mark(unused, "their job", "best")

    assert "The weights store has 2 folders" in run("status").stdout
    assert re.search(rf"their job +best .* no +\S+{unused}", run("store", "list").stdout)
    assert "Aborted" in run("store", "clear").stderr
    assert "not the digest of unused weights" in run("store", "clear", used, "--yes").stderr
    assert listed() == {used, unused}
    run("store", "adopt", "--yes")
    assert listed() == {unused}
    run("store", "clear", "--yes")
    assert listed() == set()


def test_status_shows_why_requests_wait(run, stack):
    stuck = stack.client().create_job("stuck", micro_model(), "full", gpus_per_replica=64)
    stuck.sample([20], n=3)

    def backlog():
        pools = json.loads(run("status", "--json").stdout)["pools"]
        found = next(pool for pool in pools if pool["pool_id"] == stuck.pool_id).get("backlog", {})
        return found.get("waiting_sequences") and found

    found = wait_until(backlog)
    assert found["pending_requests"] == 1
    ((reason, count),) = found["waiting_sequences"].items()
    assert count == 3
    assert f"3 sequences wait for: {reason}" in run("status").stdout
    stuck.delete()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["sample", "nobody", "1"], "nobody"),
        (["sample", JOB], "token ids or with --text"),
        (["sample", JOB, "hello"], "not a token id"),
        (["sample", JOB, "999999"], "999999"),
        (["sample", JOB, "20", "--temperature", "nan"], "temperature"),
        (["publish", JOB, "step-2", "no such folder"], "no such folder"),
        (["job", "show", "nobody"], "nobody"),
        (["job", "delete", "nobody"], "nobody"),
        (["status", "--pool-manager", "nowhere"], "HOST:PORT"),
    ],
)
def test_a_failure_is_one_line(run, job, arguments, words):
    outcome = run(*arguments)
    assert outcome.exit_code == 1
    (line,) = outcome.stderr.splitlines()
    assert line.startswith("Error: ")
    assert words in line


def test_every_flag_has_its_variable():
    context = click.Context(rollpool)
    commands = [rollpool.get_command(context, name) for name in rollpool.list_commands(context)]
    commands += [each for group in commands for each in getattr(group, "commands", {}).values()]
    options = [p for command in commands for p in command.params if isinstance(p, click.Option)]
    assert len(options) > 30
    assert [each.name for each in options if not str(each.envvar).startswith("ROLLPOOL_")] == []


@pytest.mark.slow
def test_sample_takes_and_gives_text_through_the_models_tokenizer(run, stack):
    job = stack.client().create_job("words", tiny_model(), "lora")
    tokenizer = load_tokenizer(str(tiny_model()))
    (expected,) = job.sample(tokenizer.encode("hello"), seed=0, max_tokens=9).result(60).sequences
    shown = run("sample", "words", "--text", "hello", "--seed", 0, "--max-tokens", 9, "--json")
    (sequence,) = json.loads(shown.stdout)["sequences"]
    assert sequence["token_ids"] == expected.token_ids.tolist()
    assert sequence["text"] == tokenizer.decode(sequence["token_ids"], skip_special_tokens=True)
    job.delete()
