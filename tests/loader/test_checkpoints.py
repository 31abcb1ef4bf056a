"""A damaged or unreachable checkpoint gives a message that says what to do."""

import http.server
import json
import shutil
import threading

import pytest
import torch
from safetensors.torch import load_file, save_file

import calotype
from calotype.bench.checkpoints import update_json
from calotype.inputs.checkpoint import Checkpoint
from calotype.loader.weights import Weights
from calotype.runner.parallel import Group

WEIGHTS = "diffusion_pytorch_model.safetensors"


@pytest.fixture
def copy(qwen, tmp_path):
    return shutil.copytree(qwen, tmp_path / "model")


def rewrite(file, change):
    save_file(change({name: tensor.clone() for name, tensor in load_file(file).items()}), file)


def lose_a_shard(folder):
    index = {"weight_map": {"img_in.weight": WEIGHTS, "proj_out.weight": "second.safetensors"}}
    (folder / f"{WEIGHTS}.index.json").write_text(json.dumps(index))


DAMAGE = {
    "second.safetensors is missing": lose_a_shard,
    "is damaged.*download it again": lambda folder: (folder / WEIGHTS).write_bytes(b"version https://git-lfs"),
    "lacks the tensor img_in.weight; download": lambda folder: rewrite(
        folder / WEIGHTS, lambda tensors: {"other": tensors["img_in.weight"]}
    ),
    r"img_in.weight of shape \(3, 3\) where config.json implies \(64, 64\)": lambda folder: rewrite(
        folder / WEIGHTS, lambda _: {"img_in.weight": torch.zeros(3, 3)}
    ),
    "quantised with I8 integers.*use a bf16": lambda folder: rewrite(
        folder / WEIGHTS, lambda tensors: {"img_in.weight": tensors["img_in.weight"].to(torch.int8)}
    ),
    "quantised with bitsandbytes.*family='diffusers'": lambda folder: update_json(
        folder / "config.json", quantization_config={"quant_method": "bitsandbytes"}
    ),
    "model.bin holds pickled weights": lambda folder: (folder / WEIGHTS).rename(folder / "diffusion_pytorch_model.bin"),
    "tensors that its config.json does not call for": lambda folder: None,
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damaged_transformer_weights(copy, message):
    DAMAGE[message](copy / "transformer")
    with pytest.raises(calotype.InvalidRequestError, match=message):
        weights = Weights(Checkpoint(copy), "transformer", torch.device("cpu"), torch.float32, Group())
        weights.linear("img_in", 64, 64)
        weights.finish()


def test_a_tensor_missing_from_the_vae_reaches_the_constructor(copy, private_tmp):
    rewrite(copy / "vae" / WEIGHTS, lambda tensors: {k: v for k, v in tensors.items() if k != "quant_conv.bias"})
    with pytest.raises(calotype.InvalidRequestError, match=r"lacks the tensor quant_conv\.bias; download"):
        calotype.Client(copy, device="cpu")
    assert private_tmp.remains() == []


@pytest.mark.full
def test_a_native_family_never_runs_a_checkpoints_code(copy):
    (copy / "vae" / "own.py").write_text(f"open({str(copy / 'ran')!r}, 'w')")
    update_json(copy / "model_index.json", vae=["own", "Decoder"])
    with pytest.raises(calotype.InvalidRequestError, match="trust_remote_code=True"):
        calotype.Client(copy, device="cpu")
    assert not (copy / "ran").exists()


def test_a_missing_folder(tmp_path):
    with pytest.raises(calotype.InvalidRequestError, match=r"is not a folder; give the folder that holds"):
        calotype.Client(tmp_path / "absent")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"version": 2}, "has version 2; this release reads version 1"),
        ({"steps": 4}, "must be"),
        ({"defaults": []}, "must be"),
    ],
)
def test_a_bad_defaults_file(copy, content, message):
    (copy / "generation_defaults.json").write_text(json.dumps(content))
    with pytest.raises(calotype.InvalidRequestError, match=message):
        calotype.Client(copy, device="cpu")


class GatedHub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo" if "gated" in self.path else "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_GET = do_HEAD

    def log_message(self, *arguments):
        pass


@pytest.mark.parametrize(
    ("model", "offline", "message"),
    [
        ("someone/gated", "0", "it is gated; accept its terms .* `hf auth login`"),
        ("someone/absent", "0", "no folder or hub repository has that name"),
        ("someone/any", "1", "check the network and HF_HUB_OFFLINE"),
    ],
)
def test_a_hub_that_refuses(model, offline, message, monkeypatch, tmp_path):
    with http.server.HTTPServer(("127.0.0.1", 0), GatedHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        settings = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_OFFLINE": offline}
        for name, value in (settings | {"HF_HUB_CACHE": str(tmp_path), "NO_PROXY": "127.0.0.1"}).items():
            monkeypatch.setenv(name, value)
        try:
            with pytest.raises(calotype.InvalidRequestError, match=message):
                calotype.Client(model)
        finally:
            hub.shutdown()
