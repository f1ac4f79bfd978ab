"""Base models from a folder, and from a small Hub on loopback through the real Hub client."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import numpy as np
import pytest
from huggingface_hub import constants

from rollpool.common.errors import RollpoolError
from rollpool.pool_manager.weights import base_model
from rollpool.pool_manager.weights.base_model import BaseModel, read_layout, resolve_base_model
from rollpool.pool_manager.weights.model_folder import ModelFolder
from tests.support.models import checkpoint, micro_model, read_safetensors, write_safetensors

NAME, FIRST, SECOND = "org/model", "1" * 40, "2" * 40


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.answering.wait()
        repo, _, rest = self.path[1:].partition("/resolve/")
        revision, _, name = rest.partition("/")
        commit = hub.newest if revision == "main" else revision
        if repo != NAME:
            return self.reply(404, {"X-Error-Code": "RepoNotFound"})
        if not (path := hub.commits[commit] / name).exists():
            told = {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
            return self.reply(404, {} if hub.is_mirror else told)
        body = path.read_bytes()
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha256(body).hexdigest()}
        if span := self.headers["Range"]:
            start, end = map(int, span.removeprefix("bytes=").split("-"))
            return self.reply(206 if hub.ranges else 416, headers, body[start : end + 1])
        if self.command == "GET":
            hub.downloads.append(name)
        return self.reply(200, headers, body)

    do_HEAD = do_GET

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as hub:
        hub.commits = {
            FIRST: checkpoint(micro_model(), 1, shards=2),
            SECOND: micro_model(tied=True),
        }
        hub.newest, hub.ranges, hub.downloads, hub.answering = FIRST, True, [], threading.Event()
        hub.is_mirror = False
        hub.answering.set()
        url = f"http://127.0.0.1:{hub.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        base_model._hub_layout.cache_clear()
        base_model._hub_file.cache_clear()
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        yield hub
        hub.answering.set()
        for thread in threading.enumerate():
            if thread.name == "blocking call":
                thread.join()
        hub.shutdown()


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"vocab_size": 9, "n_positions": 7}, (9, 7, True)),
        ({"vocab_size": 9, "tie_word_embeddings": False}, (9, 0, False)),
        ({"text_config": {"vocab_size": 9, "max_position_embeddings": 7}}, (9, 7, True)),
        (
            {"vocab_size": 9, "n_positions": 8, "rope_scaling": {"type": "yarn", "factor": 4}},
            (9, 32, True),
        ),
    ],
)
def test_a_folder_is_described_by_its_config(tmp_path, config, expected):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert resolve_base_model(str(tmp_path)) == BaseModel(str(tmp_path), "", *expected)


@pytest.mark.parametrize("name", ["org/other", "{tmp}/absent", "{tmp}", "", "a\0b"])
def test_an_unknown_model_is_not_found(hub, tmp_path, name):
    with pytest.raises(RollpoolError) as caught:
        resolve_base_model(name.format(tmp=tmp_path))
    assert (caught.value.code, caught.value.reason) == (
        grpc.StatusCode.NOT_FOUND,
        "MODEL_NOT_FOUND",
    )


def test_a_hub_model_stays_on_its_commit_when_the_hub_moves_on(hub):
    pinned = resolve_base_model(NAME)
    assert pinned == BaseModel(NAME, FIRST, 512, 65536, tied=False)
    assert hub.downloads == ["config.json"]
    hub.newest = SECOND
    assert resolve_base_model(NAME).commit == SECOND
    assert resolve_base_model(NAME, FIRST) == pinned
    assert "lm_head.weight" in read_layout(pinned).tensors


@pytest.mark.parametrize("commit", [FIRST, SECOND])
@pytest.mark.parametrize("ranges", [True, False])
def test_weights_are_downloaded_only_if_the_hub_refuses_ranges(hub, commit, ranges):
    hub.ranges = ranges
    expected = read_layout(resolve_base_model(str(hub.commits[commit])))
    assert read_layout(resolve_base_model(NAME, commit)) == expected
    assert any(name.endswith(".safetensors") for name in hub.downloads) != ranges


def test_a_silent_hub_leaves_the_cached_models(hub, monkeypatch):
    cached = resolve_base_model(NAME)
    hub.answering.clear()
    monkeypatch.setattr(base_model, "CONFIG_TIMEOUT_S", 0.05)
    assert resolve_base_model(NAME) == cached
    with pytest.raises(RollpoolError, match="did not answer"):
        resolve_base_model("org/other")


def test_a_base_model_without_safetensors_is_blamed_and_not_the_checkpoint(add, own):
    model = own(micro_model())
    (model / "model.safetensors").rename(model / "pytorch_model.bin")
    with pytest.raises(RollpoolError, match="Pickles") as caught:
        add(checkpoint(micro_model(), 1), model=model)
    assert caught.value.reason == "BASE_MODEL_UNREADABLE"


def test_a_config_without_vocab_size_is_completed_from_the_embedding(own):
    model = own(micro_model())
    (model / "config.json").write_text(json.dumps({"text_config": {"model_type": "gemma3_text"}}))
    assert resolve_base_model(str(model)).vocab_size == 512


def test_of_a_hub_model_only_the_shard_that_a_trainer_left_out_is_downloaded(hub, add, own):
    model = hub.commits[FIRST] = own(hub.commits[FIRST], "model")
    tower = {"model.visual.proj.weight": np.full((2, 2), 7, "f4")}
    write_safetensors(model / "tower.safetensors", tower)
    index = json.loads((model / "model.safetensors.index.json").read_text())
    index["weight_map"] |= dict.fromkeys(tower, "tower.safetensors")
    (model / "model.safetensors.index.json").write_text(json.dumps(index))
    stored = add(checkpoint(micro_model(), 2), model=NAME)
    np.testing.assert_equal(read_safetensors(max(stored.path.glob("*.safetensors"))), tower)
    assert [name for name in hub.downloads if name.endswith("tensors")] == ["tower.safetensors"]


def test_a_hub_models_end_tokens_come_from_its_own_files(hub, add, own):
    hub.commits[FIRST], hub.commits[SECOND] = micro_model(generation_config=True), micro_model()
    folder = own(checkpoint(micro_model(), 1))
    (folder / "generation_config.json").write_text('{"eos_token_id": 3}')
    add(folder, model=NAME)
    hub.newest = SECOND
    with pytest.raises(RollpoolError, match="names the token 3 as EOS"):
        add(folder, model=NAME)


@pytest.mark.parametrize("is_mirror", [False, True], ids=["the Hub", "a mirror with plain 404s"])
def test_a_hub_models_tokenizer_is_offered_at_its_commit_without_its_weights(hub, is_mirror):
    hub.is_mirror = is_mirror
    folder = ModelFolder(resolve_base_model(NAME, SECOND), None)

    files = folder.list(without_weights=True).files

    small = [path for path in hub.commits[SECOND].iterdir() if path.suffix != ".safetensors"]
    assert {file.name: b"".join(folder.read(file, 0)) for file in files} == {
        path.name: path.read_bytes() for path in small
    }
    assert "model.safetensors" not in hub.downloads
