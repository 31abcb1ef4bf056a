"""Folders as they are published: variants, tokenizers in older forms, modular indexes, and what is downloaded."""

import importlib.util
import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import calotype
from calotype.config import DiffusionConfig
from calotype.engine.intake import plan_request
from calotype.inputs.checkpoint import Checkpoint
from calotype.inputs.tokenizer import TextTokenizer, vocabulary_file
from calotype.inputs.weight_files import choose_entry
from calotype.models.registry import choose_planner
from calotype.request import DiffusionRequest, DiffusionSamplingParams
from tests.support import assert_close, checkpoint, load_stock, media, oracle, with_defaults
from tests.support.checkpoints import example_call, update_json
from tests.support.hub import files_of, serving

KLEIN = "flux2-klein"
PLAIN = "diffusion_pytorch_model.safetensors"
HALF = "diffusion_pytorch_model.fp16.safetensors"


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(checkpoint(KLEIN), tmp_path / "model")


@pytest.mark.parametrize(
    ("names", "variant", "chosen"),
    [
        ([PLAIN, HALF], None, PLAIN),
        ([PLAIN, HALF], "fp16", HALF),
        ([HALF, "diffusion_pytorch_model.bin"], None, HALF),
        ([PLAIN], "fp16", PLAIN),
        (["model.safetensors", "model.safetensors.index.json"], None, "model.safetensors"),
        ([PLAIN, f"{PLAIN}.index.json"], None, f"{PLAIN}.index.json"),
        (["model.safetensors", "model.safetensors.index.bf16.json"], "bf16", "model.safetensors.index.bf16.json"),
    ],
)
def test_the_choice_of_variant(names, variant, chosen):
    assert choose_entry(names, variant, "folder").name == chosen


def test_two_variants_and_no_plain_weights_are_ambiguous():
    with pytest.raises(calotype.InvalidRequestError, match="variants 'bf16' and 'fp16'; choose one"):
        choose_entry([HALF, HALF.replace("fp16", "bf16")], None, "folder")


def test_a_tokenizer_as_vocabulary_and_merges(copy):
    whole = TextTokenizer(Checkpoint(copy), "tokenizer")
    stored = json.loads((copy / "tokenizer/tokenizer.json").read_text())
    (copy / "tokenizer/tokenizer.json").unlink()
    (copy / "tokenizer/vocab.json").write_text(json.dumps(stored["model"]["vocab"]))
    with pytest.raises(calotype.InvalidRequestError, match=r"merges\.txt is missing"):
        TextTokenizer(Checkpoint(copy), "tokenizer")
    (copy / "tokenizer/merges.txt").write_text("#version: 0.2\n")
    added = {str(token.pop("id")): token for token in stored["added_tokens"]}
    update_json(copy / "tokenizer/tokenizer_config.json", added_tokens_decoder=added)
    text = "<|im_start|>user\ncafe\u0301 \u72d0 12<think>"
    assert TextTokenizer(Checkpoint(copy), "tokenizer").encode(text) == whole.encode(text)


def with_sentencepiece(folder):
    import sentencepiece

    model = shutil.copytree(checkpoint("wan"), folder)
    (model / "tokenizer/tokenizer.json").unlink()
    trained = io.BytesIO()
    special = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1, "minloglevel": 2}
    sentences = iter(["a red fox in the snow", "the warm-up of a quick brown dog"])
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=sentences, model_writer=trained, vocab_size=26, **special
    )
    (model / "tokenizer/spiece.model").write_bytes(trained.getvalue())
    return model


@pytest.mark.full
def test_a_tokenizer_as_sentencepieces_model(tmp_path):
    model, call = with_sentencepiece(tmp_path / "wan"), example_call("wan") | {"seed": 0}
    with calotype.Client(model, device="cpu") as client:
        assert_close(media(client.generate(**call)), oracle(load_stock(model), **call))


def test_a_missing_package_is_named(tmp_path, monkeypatch):
    folder = Checkpoint(with_sentencepiece(tmp_path / "wan"))
    assert vocabulary_file(folder, "tokenizer").name == "spiece.model"
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name != "sentencepiece")
    with pytest.raises(calotype.InvalidRequestError, match="pip install sentencepiece"):
        vocabulary_file(folder, "tokenizer")


def make_modular(model, name, elsewhere):
    """The VAE has never been loaded, and lies `elsewhere`."""
    index = json.loads((model / "model_index.json").read_text())
    (model / "model_index.json").unlink()
    shutil.rmtree(model / "vae")
    modular = {"_class_name": name}
    for component, entry in index.items():
        if isinstance(entry, list):
            more = {"pretrained_model_name_or_path": str(elsewhere), "subfolder": component, "type_hint": entry}
            modular[component] = [None, None, more] if component == "vae" else [*entry, more]
    (model / "modular_model_index.json").write_text(json.dumps(modular))


def test_a_modular_index(copy):
    make_modular(copy, "Flux2KleinModularPipeline", checkpoint(KLEIN))
    found = Checkpoint.find(str(copy))
    assert (found.pipeline, found.index["is_distilled"]) == ("Flux2KleinPipeline", True)
    assert found.index["vae"] == ["diffusers", "AutoencoderKLFlux2"]
    assert (found.locate("vae"), found.locate("transformer")) == (checkpoint(KLEIN) / "vae", copy / "transformer")


@pytest.mark.full
@pytest.mark.parametrize(("family", "name"), [(KLEIN, "Flux2KleinBase"), ("sd3", "StableDiffusion3")])
def test_a_modular_index_gives_the_plain_pipelines_picture(family, name, tmp_path):
    model, call = shutil.copytree(checkpoint(family), tmp_path / "model"), example_call(family) | {"seed": 0}
    pipeline = load_stock(model)
    if family == KLEIN:
        pipeline.register_to_config(is_distilled=False)
    make_modular(model, f"{name}ModularPipeline", checkpoint(family))
    with calotype.Client(model, device="cpu") as client:
        assert_close(client.generate(**call, output_type="np").images, oracle(pipeline, **call))


def test_a_distilled_model_warns_only_of_its_pipelines_default_steps(copy, tmp_path):
    def warnings(model, **arguments):
        folder, config = Checkpoint(model), DiffusionConfig(str(model))
        request = DiffusionRequest("a", "a fox", DiffusionSamplingParams.from_arguments(arguments))
        return plan_request(choose_planner(folder, config)(folder, config), request).warnings

    update_json(copy / "model_index.json", is_distilled=False)
    assert warnings(copy) == ()
    update_json(copy / "model_index.json", is_distilled=True)
    assert warnings(copy) == ("this distilled model wants num_inference_steps=4, and the default of 50 runs",)
    assert warnings(copy, num_inference_steps=50) == ()
    assert warnings(with_defaults(copy, tmp_path / "own", num_inference_steps=6)) == ()
    assert "the default of 28" in warnings(checkpoint("flux1-schnell"))[0]


@pytest.fixture
def on_hub(tmp_path):
    """Runs code against a hub on loopback, and gives the weights that its cache then has."""
    klein = files_of(checkpoint(KLEIN))
    weights = klein.pop(f"transformer/{PLAIN}")
    klein |= {
        f"transformer/{PLAIN}.index.json": json.dumps(
            {"metadata": {}, "weight_map": {"a": "diffusion_pytorch_model-00001-of-00001.safetensors"}}
        ).encode(),
        "transformer/diffusion_pytorch_model-00001-of-00001.safetensors": weights,
        "transformer/diffusion_pytorch_model-00001-of-00002.safetensors": b"an older set of shards",
        "flux-2-klein.safetensors": weights,
        f"vae/{HALF}": klein[f"vae/{PLAIN}"],
        "vae/diffusion_pytorch_model.bin": b"a pickle",
        "text_encoder/model.bf16.safetensors": klein.pop("text_encoder/model.safetensors"),
    }
    vae = {"config.json": klein["vae/config.json"], PLAIN: klein[f"vae/{PLAIN}"], "single.safetensors": b"the same"}
    peft = {"adapter_model.safetensors": weights, "adapter_config.json": b"{}", "early/a.safetensors": b""}

    def run(code, offline="0"):
        code = f"from calotype.inputs import lora_files; from calotype.inputs.checkpoint import Checkpoint; {code}"
        subprocess.run([sys.executable, "-c", code], env=environment | {"HF_HUB_OFFLINE": offline}, check=True)
        cached = (path for path in tmp_path.glob("*/snapshots/*/**/*") if path.suffix in (".safetensors", ".bin"))
        return {
            Path(
                path.relative_to(tmp_path).parts[0].rpartition("--")[2], *path.relative_to(tmp_path).parts[3:]
            ).as_posix()
            for path in cached
        }

    with serving({"some/klein": klein, "some/vae": vae, "some/peft": peft}, tmp_path) as (_, environment):
        yield run


ENCODER = "klein/text_encoder/model.bf16.safetensors"
SHARD = "klein/transformer/diffusion_pytorch_model-00001-of-00001.safetensors"
OPEN = "c = Checkpoint.find('some/klein', {}); [c.weight_files(n) for n in ('transformer', 'vae', 'text_encoder')]"


def test_one_copy_of_each_component_is_downloaded_and_then_opens_offline(on_hub):
    assert on_hub(OPEN.format("variant='fp16'")) == {ENCODER, SHARD, f"klein/vae/{HALF}"}
    assert on_hub(OPEN.format(""), offline="1") == {ENCODER, SHARD, f"klein/vae/{HALF}"}


def test_replaced_weights_are_not_downloaded_and_a_peft_loras_config_is(on_hub):
    components = {"vae": "some/vae", "transformer": "some/klein/flux-2-klein.safetensors"}
    lora = "assert lora_files.peft_config(lora_files.download('some/peft'))"
    downloaded = on_hub(f"{OPEN.format(f'components={components}')}; {lora}")
    assert downloaded == {ENCODER, f"vae/{PLAIN}", "klein/flux-2-klein.safetensors", "peft/adapter_model.safetensors"}


@pytest.mark.full
def test_a_cache_that_diffusers_filled_opens_offline(on_hub):
    filled = on_hub("import diffusers; diffusers.DiffusionPipeline.download('some/klein', variant='bf16')")
    assert on_hub(OPEN.format(""), offline="1") == filled
