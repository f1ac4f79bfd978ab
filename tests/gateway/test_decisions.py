"""The gateway's synchronous parts: settings, what a trainer is given, and what is stored."""

import msgspec
import numpy as np
import pytest

from rollpool import RollpoolError
from rollpool.client.rollouts.endpoint import read_record
from rollpool.common.access import OPEN
from rollpool.common.routed_experts import pack
from rollpool.gateway import listing, settings
from rollpool.gateway.chat.messages import Ask
from rollpool.gateway.chat.tree import Turn
from rollpool.gateway.listener import Listener
from rollpool.gateway.store import formats
from rollpool.v1.endpoint_pb2 import ListTurnsResponse
from rollpool.v1.sampling_pb2 import SampleRequest, SamplingParams, Sequence


@pytest.mark.parametrize(
    ("endpoint", "named", "agent", "sent"),
    [
        ({"temperature": 1}, [], {"temperature": 0, "top_k": 5}, {"temperature": 1, "top_k": 5}),
        ({"stop": ["a"]}, [], {"stop": ["b"]}, {"stop": ["a"]}),
        ({}, ["stop", "frequency_penalty"], {"stop": ["b"], "frequency_penalty": 1}, {}),
        ({"regex": "a+"}, [], {"json_schema": "{}"}, {"regex": "a+"}),
        ({"min_tokens": 9}, [], {"max_tokens": 4}, {"min_tokens": 9, "max_tokens": 9}),
        ({"max_tokens": 4}, [], {"min_tokens": 9}, {"min_tokens": 4, "max_tokens": 4}),
    ],
)
def test_an_endpoints_params_replace_the_agents(endpoint, named, agent, sent):
    chosen, params = SampleRequest(params=endpoint), SamplingParams(**agent)
    settings.lay_over(params, chosen, settings.fixed_params(chosen, named))
    assert params == SamplingParams(**sent)


@pytest.mark.parametrize(
    ("fields", "named", "words"),
    [
        ({"request_id": "a"}, [], "request_id"),
        ({"params": {"prompt_logprobs": True}}, [], "prompt_logprobs"),
        ({}, ["temprature"], "temprature"),
    ],
)
def test_a_setting_that_an_endpoint_cannot_honour_is_named(fields, named, words):
    with pytest.raises(RollpoolError, match=words):
        settings.fixed_params(SampleRequest(**fields), named)


def test_the_predictor_hears_of_the_route_the_tools_and_the_reasoning():
    def tags(*names, **fields):
        hints = settings.hints("chat", Ask(tools=[{"name": name} for name in names], **fields))
        chosen = SampleRequest(tags={"workload": "math"})
        return dict(settings.turn_request(chosen, b"", SamplingParams(), 1, hints).tags)

    assert tags() == {"route": "chat", "workload": "math"}
    assert tags(stream=True, effort="low") == tags() | {"route": "chat stream", "reasoning": "low"}
    assert tags("a", "b") == tags("b", "a") != tags("a")


def turn(name, parent="", asked=0):
    prompt = np.array([ord(name[0])], "<u4").tobytes()
    return Turn(name, parent, "", prompt, b"", (asked, b""), (0, b""))


def listed(turns, unsent):
    sequences = [Sequence(token_ids=[1, 2]) for _ in turns]
    response = listing.list_turns(turns, sequences, listing.undelivered(turns, unsent))
    rows = [
        (chr(t.added_token_ids[0]), t.parent if t.HasField("parent") else None, t.branch_cause)
        for t in response.turns
    ]
    return rows, response.undelivered_tokens


def test_an_unsent_turn_is_left_out_unless_the_agent_went_on_from_it():
    turns = [turn("a-0"), turn("b-0"), turn("c-0", "b-0"), turn("d-0", "c-0")]
    assert listed(turns, dict.fromkeys("abd", 0)) == ([("b", None, ""), ("c", 0, "")], 4)


def test_a_turn_with_no_note_counts_unless_the_agent_asked_anew():
    turns = [turn("a-0"), turn("b-0"), turn("c-0", "b-0")]
    assert listed(turns, {"a": 1000, "c": 2000}) == ([("b", None, ""), ("c", 0, "")], 2)


def test_a_turn_with_no_note_gives_way_to_one_that_arrived_before_it_was_saved():
    assert listed([turn("a-0"), turn("b-0")], {"b": 1000}) == ([("a", None, "")], 2)


def test_turns_that_ran_side_by_side_count_as_branches():
    turns = [
        turn("a-0"),
        turn("a-1"),
        turn("b-0", asked=1),
        turn("c-0", "a-1"),
        turn("d-0", "a-1", 2),
    ]
    causes = [cause for *_, cause in listed(turns, {})[0]]
    assert causes == ["", "resampled", "new_conversation", "", "history_changed"]


def test_a_turns_experts_are_joined_to_its_parents():
    rows = np.arange(12, dtype="u1").reshape(6, 1, 2)
    first, second = (
        Sequence(
            token_ids=[5, 6], logprobs=[0, 0], finish_reason=1, routed_experts=pack(part, start)
        )
        for part, start in ((rows[:3], 0), (rows[3:], 3))
    )
    turns = [
        {"added_token_ids": [1, 2], "sequence": first},
        {"added_token_ids": [3], "parent": 0, "sequence": second},
    ]
    _, last = read_record(ListTurnsResponse(turns=turns)).turns
    assert last.prompt_token_ids == [1, 2, 5, 6, 3]
    assert np.array_equal(last.sequence.routed_experts, rows)


def test_a_record_of_a_later_format_is_refused():
    spec = formats.EndpointSpec("ann", b"", [], False)
    assert formats.decode_spec(formats.encode(spec)) == spec
    with pytest.raises(RollpoolError, match=r"format 2.*upgrade"):
        formats.decode_spec(msgspec.msgpack.encode({"version": 2}))


def test_the_advertised_address_becomes_a_url():
    listener = Listener("127.0.0.1:0", OPEN, None, None)
    assert listener.url(None) == f"http://{listener.address}"
    assert listener.url("gateway:80") == "http://gateway:80"
    assert listener.url("https://example.com/rl/v1/") == "https://example.com/rl"
    for wrong in "grpc://gateway:80", "gateway:port", "http://":
        with pytest.raises(RollpoolError, match="--advertise"):
            listener.url(wrong)
    with pytest.raises(RollpoolError, match="cannot listen"):
        Listener(listener.address, OPEN, None, None)
    with pytest.raises(RollpoolError, match="not loopback"):
        Listener("0.0.0.0:0", OPEN, None, None)
