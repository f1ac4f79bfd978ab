import json
import random

import grpc
import pytest
import yaml

from rollpool.common.config import Config, load_config
from rollpool.common.errors import RollpoolError
from rollpool.common.limits import Limits

SAMPLE = """\
# café
models:
  - name: Qwen/Qwen3-8B
    engine_args: ["--max-model-len", "16384"]
    logprobs: raw
    routing:
      policy: cache_aware
      max_in_flight: 256
      buckets:
        - id: short
          stage: prefill
          rank: 1
          max_extend_tokens: 2048
          worker_ids: ["http://127.0.0.1:8001"]
          policy: round_robin
    admission:
      mode: "off"
      horizon_s: 12.5
limits:
  max_n: 64
"""
SAMPLE_JSON = json.dumps(yaml.safe_load(SAMPLE), indent="\t")


@pytest.fixture
def load(tmp_path):
    def load(content, name="rollpool.yaml"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(path)

    return load


def refusal(call, *arguments):
    with pytest.raises(RollpoolError) as caught:
        call(*arguments)
    assert caught.value.code is grpc.StatusCode.INVALID_ARGUMENT
    assert caught.value.reason == "INVALID_CONFIG"
    return caught.value.message


def with_bucket(keys):
    return "models: [{name: m, routing: {buckets: [{id: b, " + keys + "}]}}]"


def test_every_setting_reaches_its_field(load):
    config = load(SAMPLE)
    model = config.for_model("Qwen/Qwen3-8B")
    assert (model.engine_args, model.logprobs) == (["--max-model-len", "16384"], "raw")
    assert (model.routing.policy, model.routing.max_in_flight) == ("cache_aware", 256)
    (bucket,) = model.routing.buckets
    assert (bucket.rank, bucket.max_extend_tokens, bucket.policy) == (1, 2048, "round_robin")
    assert (model.admission.mode, model.admission.horizon_s) == ("off", 12.5)
    assert config.limits == Limits(max_n=64)


@pytest.mark.parametrize("content", ["", "# nothing yet\n", "{}", "---\n", "models:\nlimits:\n"])
def test_an_empty_file_is_the_defaults(load, content):
    assert load(content) == load_config(None) == Config.from_json("") == Config()


def test_a_model_with_no_entry_gets_the_defaults(load):
    model = load(SAMPLE).for_model("other")
    assert (model.name, model.engine_args, model.logprobs) == ("other", [], None)
    assert (model.routing.policy, model.routing.decode_policy) == (None, "power_of_two")
    assert (model.routing.capacity_check, model.routing.max_in_flight) == (True, None)
    assert model.admission.model_dump() == {"mode": "shadow", "horizon_s": 30, "half_life_s": 900}


def test_hub_ids_match_in_any_case_and_folders_only_in_their_own(load):
    config = load("models: [{name: Org/Model, logprobs: raw}, {name: /m/A/, logprobs: raw}]")
    names = ["org/model", "/m/A", "/m/a"]
    assert [config.for_model(name).logprobs for name in names] == ["raw", "raw", None]


SAVED_AS = {
    "bom": SAMPLE.encode("utf-8-sig"),
    "crlf": SAMPLE.replace("\n", "\r\n"),
    "cr": SAMPLE.replace("\n", "\r"),
    "utf-16": SAMPLE.encode("utf-16"),
    "utf-16-le with no mark": SAMPLE.encode("utf-16-le"),
    "utf-16-be with no mark": SAMPLE.encode("utf-16-be"),
    "utf-32": SAMPLE.encode("utf-32"),
    "json with tabs": SAMPLE_JSON,
    "json from powershell": SAMPLE_JSON.replace("\n", "\r\n").encode("utf-16"),
    "json with off as false": SAMPLE_JSON.replace('"off"', "false"),
    "json with a bare argument": SAMPLE_JSON.replace('"16384"', "16384"),
    "bare off": SAMPLE.replace('"off"', "off"),
    "upper case": SAMPLE.replace('"off"', "OFF").replace("prefill", "Prefill"),
    "other separators": SAMPLE.replace("cache_aware", "Cache-Aware").replace("round_r", "RoundR"),
    "quoted numbers": SAMPLE.replace("256", '"256"').replace("12.5", "'12.5'"),
    "bare argument": SAMPLE.replace('"16384"', "16384"),
    "whole floats": SAMPLE.replace("256", "256.0"),
    "leading zero": SAMPLE.replace("64", "064"),
    "underscores": SAMPLE.replace("2048", "2_048"),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_file_loads_the_same_however_it_was_saved(load, form):
    assert load(SAVED_AS[form]) == load(SAMPLE)


def test_text_that_looks_like_a_number_or_a_switch_stays_as_typed(load):
    config = load(
        "models: [{name: 1.10, engine_args: [--x, 0.90, 1e-5, no], "
        "routing: {buckets: [{id: 007, worker_labels: {spot: yes, 8: 2024-01-02}}]}}]"
    )
    model = config.for_model("1.10")
    assert model.engine_args == ["--x", "0.90", "1e-5", "no"]
    assert model.routing.buckets[0].id == "007"
    assert model.routing.buckets[0].worker_labels == {"spot": "yes", "8": "2024-01-02"}


def test_anchors_and_merges_work_and_own_keys_win(load):
    config = load(
        "models:\n- {name: a, routing: &shared {policy: random, max_in_flight: 1}}\n"
        "- {name: b, routing: {max_in_flight: 2, <<: *shared}}"
    )
    routing = config.for_model("b").routing
    assert (routing.policy, routing.max_in_flight) == ("random", 2)


BOMB = "a0: &a0 [x]\n" + "".join(
    f"a{i + 1}: &a{i + 1} [{', '.join([f'*a{i}'] * 9)}]\n" for i in range(12)
)
REFUSED = [
    ("model: []", "model: unknown key; the nearest valid key here is 'models'"),
    ("limits: {MAX_N: }", "limits.MAX_N: unknown key; the nearest valid key here is 'max_n'"),
    ("max_n: 4", "max_n: misplaced key, which belongs in limits"),
    ("models: [{name: m, policy: random}]", "belongs in models[].routing or"),
    (with_bucket("worker_id: [a]"), "buckets[0].worker_id: unknown key; the nearest valid key"),
    (with_bucket("worker_id: [a]"), "'worker_ids'"),
    (with_bucket("policy: sticky"), "round_robin, random, power_of_two, load_based, session_aware"),
    (with_bucket("policy: round_robbin"), "did you mean round_robin?"),
    (with_bucket("stage: both"), "stage: must be one of prefill, decode, not 'both'"),
    (with_bucket("worker_ids: a"), "worker_ids: must be a list, not 'a'"),
    (with_bucket("worker_ids: ['']"), "worker_ids[0]: must be some text"),
    (with_bucket("worker_labels: [a=b]"), "worker_labels: must be a mapping"),
    (with_bucket("min_extend_tokens: 9, max_extend_tokens: 8"), "(9) is above max_extend_tokens"),
    (with_bucket("min_sequence_tokens: 9, max_context_tokens: 8"), "nothing fits"),
    (with_bucket("stage: decode, max_pending_prefill_tokens: 1"), "of the prefill stage"),
    (with_bucket("rank: 0}, {id: b"), "buckets: 2 entries have the id 'b'"),
    ("models: [{name: m}, {name: M}]", "models: 2 entries have the name 'm'"),
    ("models: [{}]", "models[0].name: is required"),
    ("models: {m: {}}", "models: must be a list, not a mapping"),
    ("models: [{name: m, engine_args: ['--dtype half']}]", "needs two items"),
    ("models: [{name: m, engine_args: [{a: 1}]}]", "engine_args[0]: must be text"),
    ("models: [{name: m, admission: {mode: on}}]", "must be one of off, shadow, enforce"),
    ("models: [{name: m, routing: {capacity_check: 2}}]", "must be true or false"),
    ("models: [{name: m, routing: {buckets: [{id: b}], buckets_file: f}}]", "keep one"),
    ("limits: {max_n: 0}", "limits.max_n: must be at least 1"),
    ("limits: {max_n: 1.5}", "limits.max_n: must be a whole number"),
    ("limits: {max_n: 1.000}", "limits.max_n: must be a whole number"),
    ("limits: {max_n: '1,024'}", "limits.max_n: must be a whole number"),
    ("limits: {max_n: 99999999999999999999}", "limits.max_n: must be at most"),
    ('{"limits": {"max_n": ' + "9" * 5000 + "}}", "limits.max_n: must be a whole number"),
    ('{"limits": {"max_n": true}}', "limits.max_n: must be a whole number"),
    ('{"limits": {"result_ttl_s": true}}', "limits.result_ttl_s: must be a number"),
    ('{"limits": {"result_ttl_s": NaN}}', "limits.result_ttl_s: must be a finite number"),
    ("limits: {result_ttl_s: .inf}", "limits.result_ttl_s: must be a number of seconds"),
    ("limits: {result_ttl_s: 10m}", "limits.result_ttl_s: must be a number of seconds"),
    ("limits: {result_ttl_s: 0}", "limits.result_ttl_s: must be above 0"),
    ("limits:\n  max_n: 1\n  max_n: 2", "line 3: the key 'max_n' is given twice"),
    ('{"limits": {}, "limits": {}}', "the key 'limits' twice"),
    ('{"limits": {"max_n": 1}', "is not valid JSON: line 1"),
    ("limits:\n\tmax_n: 1", "line 2, column 1: a tab"),
    (SAMPLE.replace("name: ", "name:\u00a0"), "line 3 has a no-break space"),
    ("// ours\n" + SAMPLE_JSON, "a comment starts with #"),
    ("limits: {}\n---\nmodels: []", "expected a single document"),
    ("limits: {}\nmodels: \x07", "line 2 has the control character U+0007"),
    ("limits: !include other.yaml", "the tag '!include' is not supported"),
    ("limits: !!python/name:os.getcwd", "is not supported"),
    ("? [a]\n: b", "a key must be a plain name"),
    ("- a", "the top level: must be a mapping"),
    (SAMPLE.encode("latin-1"), "line 1 is not UTF-8"),
    (BOMB, "expands to more than"),
    ("models: &a [*a]", "nested more than"),
    ("[" * 5000, "nested more than"),
    ("#" * (2**20 + 1), "is larger than"),
]


@pytest.mark.parametrize(("content", "cause"), REFUSED, ids=[cause for _, cause in REFUSED])
def test_a_bad_file_is_refused_with_its_name_the_key_and_the_cause(load, content, cause):
    message = refusal(load, content)
    assert "rollpool.yaml" in message
    assert cause in message


def test_many_problems_are_listed_up_to_a_limit(load):
    message = refusal(load, "".join(f"key{i}: 1\n" for i in range(25)))
    assert message.count("unknown key") == 10
    assert message.endswith("and 15 more")


def test_a_missing_file_or_a_folder_is_refused(tmp_path):
    assert "No such file" in refusal(load_config, tmp_path / "absent.yaml")
    assert "cannot be read" in refusal(load_config, tmp_path)


FROM_FILE = "models: [{name: m, routing: {buckets_file: buckets.json}}]"


@pytest.mark.parametrize("text", ['[{"id":"b","rank":3}]', '{"buckets":[{"id":"b","rank":3}]}'])
def test_a_buckets_file_beside_the_config_is_inlined(load, tmp_path, text):
    (tmp_path / "buckets.json").write_text(text, encoding="utf-8-sig")
    config = load(FROM_FILE)
    (tmp_path / "buckets.json").unlink()
    assert Config.from_json(config.to_json()) == config == load(with_bucket("rank: 3"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[{"id": "b", "rnak": 3}]', "buckets[0].rnak: unknown key; the nearest valid key here is"),
        ('{"bucket": []}', "the nearest valid key here is 'buckets'"),
        ('[{"id": "b"}, {"id": "b"}]', "2 entries have the id 'b'"),
        ("", "must be a mapping of keys to values, not empty"),
        (None, "cannot be read"),
    ],
)
def test_a_bad_buckets_file_is_named_with_the_key_that_points_to_it(load, tmp_path, text, cause):
    if text is not None:
        (tmp_path / "buckets.json").write_text(text)
    message = refusal(load, FROM_FILE)
    assert "buckets.json (models[0].routing.buckets_file)" in message
    assert cause in message


def test_a_config_from_another_service_cannot_make_us_read_a_file():
    assert "buckets_file works only" in refusal(Config.from_json, FROM_FILE)


@pytest.mark.parametrize("seed", range(4))
def test_any_damage_gives_a_refusal_or_a_config_that_survives_json(load, seed):
    rng = random.Random(seed)
    pieces = [
        *":-[]{},&*!|>'\"#?%\t\n\0é",
        "",
        "null",
        "<<: ",
        ".nan",
        '"\\ud800"',
        '"\\UFFFFFFFF"',
    ]
    loaded = 0
    for _ in range(150):
        text = rng.choice([SAMPLE, SAMPLE_JSON])
        for _ in range(rng.randint(1, 2)):
            start = rng.randrange(len(text))
            text = text[:start] + rng.choice(pieces) + text[start + rng.choice([0, 1, 8]) :]
        try:
            config = load(text)
        except RollpoolError as error:
            assert b"rollpool.yaml" in error.message.encode()
        else:
            assert Config.from_json(config.to_json()) == config
            loaded += 1
    assert 0 < loaded < 150
