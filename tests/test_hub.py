"""Loading from a small hub on loopback."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import unquote

import pytest
import timm
import torch
import transformers as tf
from huggingface_hub import constants
from safetensors.torch import save
from test_checkpoints import SQUARES, assert_is, hf_vit, lora

import bicam

TIMM = "test_vit.r160_in1k"


class Answers(BaseHTTPRequestHandler):
    """`/OWNER/NAME/resolve/REVISION/FILE`, with the hub's headers."""

    def do_HEAD(self):
        hub = self.server
        hub.requests.append(self.path)
        repository, _, rest = self.path[1:].partition("/resolve/")
        revision, _, name = map(unquote, rest.partition("/"))
        commit = hub.refs.get((repository, revision))
        body = hub.commits.get(commit, {}).get(name)
        if repository in hub.gated:
            status, error = 401, "GatedRepo"
        elif (repository, "main") not in hub.refs:
            status, error = 401, "RepoNotFound"
        elif body is None:
            status, error = 404, "EntryNotFound" if commit else "RevisionNotFound"
        else:
            status, error = 200, None
        body = b"" if error else body
        self.send_response(status)
        headers = {"X-Error-Code": error, "X-Repo-Commit": commit, "Content-Length": str(len(body))}
        if hub.is_mirror and error:
            headers = {"Content-Length": "0"}
        for header, value in (headers | {"ETag": hashlib.sha1(body).hexdigest()}).items():
            if value:
                self.send_header(header, value)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


class Hub(HTTPServer):
    is_mirror = False  # A mirror's errors are bare status codes.

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Answers)
        self.refs, self.commits, self.gated, self.requests = {}, {}, set(), []

    def push(self, repository, folder, tag="main"):
        commit = hashlib.sha1(bytes([len(self.commits)])).hexdigest()
        self.commits[commit] = {path.name: path.read_bytes() for path in folder.iterdir()}
        self.refs |= {(repository, name): commit for name in ("main", tag, commit)}
        return commit

    def stop(self):
        self.shutdown()
        self.server_close()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = Hub()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    # What HF_ENDPOINT and the like set, when huggingface_hub is imported.
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", constants.DEFAULT_ETAG_TIMEOUT)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    yield server
    server.stop()


@pytest.fixture
def push(hub, tmp_path):
    def call(version, **options):
        folder = tmp_path / f"version{version}"
        module = hf_vit(version, [f"{name}{version}" for name in "abcd"[: version + 1]])
        module.save_pretrained(folder, **options)
        tf.ViTImageProcessor(size=32, image_mean=[version / 4] * 3).save_pretrained(folder)
        hub.push("me/vit", folder, tag=f"v{version}")
        return module

    return call


def assert_version(model, module, version):
    assert_is(model, module, SQUARES)
    assert model.labels[0] == f"a{version}"
    assert model.require_preprocess().mean[0] == pytest.approx(version / 4)


def test_a_new_push_is_loaded_and_a_revision_stays(hub, push):
    first = push(1)
    assert_version(bicam.load("me/vit"), first, 1)
    second = push(2, max_shard_size="20KB")
    assert_version(bicam.load("me/vit"), second, 2)
    for revision in ("v1", hub.refs["me/vit", "v1"]):
        assert_version(bicam.load("me/vit", revision=revision), first, 1)
    hub.requests.clear()
    assert_version(bicam.load("me/vit"), second, 2)
    assert len(hub.requests) == 1


def test_a_timeout_of_decades(push, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    first = push(1)
    assert_version(bicam.load("me/vit"), first, 1)


def test_a_users_module_gets_the_processor_of_its_own_commit(hub, push):
    for version in (1, 2):
        expected = push(version)
        module = tf.ViTForImageClassification.from_pretrained("me/vit")
        push(3)
        hub.requests.clear()
        model = bicam.load(module)
        assert not hub.requests
        assert_version(model, expected, version)


@pytest.mark.parametrize("cause", ["HF_HUB_OFFLINE", "cannot be reached"])
def test_the_cache_stands_in_for_the_hub_at_once(hub, push, monkeypatch, cause):
    module = push(1)
    bicam.load("me/vit")
    push(2)
    if cause == "HF_HUB_OFFLINE":
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    else:
        hub.stop()
    monkeypatch.setattr("time.sleep", lambda _: pytest.fail("it waited to try again"))
    assert_version(bicam.load("me/vit"), module, 1)
    for name, revision in (("me/vit", "v2"), ("me/other", None), (TIMM, None)):
        with pytest.raises(bicam.BicamError, match=f"not in the cache.*{cause}"):
            bicam.load(name, revision=revision)


def test_the_hubs_refusals_say_what_to_do(hub, push, command):
    push(1)
    with pytest.raises(bicam.BicamError, match="no such model"):
        bicam.load("me/typo")
    assert "no revision 'v9'" in command("explain", "--revision", "v9", model="me/vit")[2]
    hub.gated.add("me/vit")
    with pytest.raises(bicam.BicamError, match=r"gated.*hf auth login"):
        bicam.load("me/vit")


def test_timms_names_and_repositories_take_a_revision(hub, tmp_path):
    from timm.models._hub import save_for_hf

    inputs, versions = torch.randn(1, 3, 160, 160), {}
    for tag in ("v1", "v2"):
        versions[tag] = timm.create_model(TIMM).eval()
        names = [f"{tag} {index}" for index in range(1000)]
        save_for_hf(versions[tag], tmp_path / tag, {"label_names": names})
        hub.push("me/timm", tmp_path / tag, tag)
        (tmp_path / tag / "model.safetensors").write_bytes(save(versions[tag].state_dict()))
        hub.push(f"timm/{TIMM}", tmp_path / tag, tag)
        assert bicam.load("me/timm").labels[0] == f"{tag} 0"
        assert_is(bicam.load(TIMM), versions[tag], inputs)
    for name in ("me/timm", TIMM, f"timm/{TIMM}"):
        assert_is(bicam.load(name, revision="v1"), versions["v1"], inputs)
    assert bicam.load(TIMM).labels[0].startswith("tench")


@pytest.mark.parametrize("is_mirror", [False, True])
def test_a_peft_adapter_on_the_hub(hub, push, tmp_path, is_mirror):
    hub.is_mirror = is_mirror
    push(1)
    tuned = lora(bicam.load("me/vit").module, tmp_path / "adapter", "all-linear")
    hub.push("me/lora", tmp_path / "adapter")
    assert_version(bicam.load("me/lora"), tuned, 1)


def test_a_revision_of_what_is_not_on_the_hub_is_refused(model, tmp_path):
    for source in (model, model.module, tmp_path, "zoo:small_model", "torchvision/swin_t"):
        with pytest.raises(bicam.BicamError, match="revision is for a model on"):
            bicam.load(source, revision="v1")
