"""What an export holds, and what a checkpoint may leave out. No Trainer runs here."""

import copy
import json
import os
import random
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import timm
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

from ddpx import DDPXError, export, storage, weights
from tests.harness import assert_close
from tests.zoo import exports, without_ddpx
from tests.zoo.exports import Holder, perturb, save_checkpoint

LLAMA, BATCH = "LlamaForCausalLM", {"input_ids": torch.arange(12)[None]}
QUERIES = {"r": 2, "target_modules": ["q_proj"]}
ADAPTERS = {
    "dora": peft.LoraConfig(r=2, target_modules=["q_proj", "embed_tokens"], use_dora=True),
    "rslora": peft.LoraConfig(**QUERIES, use_rslora=True),
    "patterns": peft.LoraConfig(
        r=2, target_modules="all-linear", rank_pattern={"v_proj": 3}, alpha_pattern={"o_proj": 1}
    ),
    "modules to save": peft.LoraConfig(**QUERIES, modules_to_save=["lm_head", "norm"]),
    "tokens": peft.LoraConfig(**QUERIES, trainable_token_indices=[1, 5]),
    "ia3": peft.IA3Config(target_modules=["v_proj", "down_proj"], feedforward_modules=["down_proj"]),
    "loha": peft.LoHaConfig(**QUERIES),
    "vera": peft.VeraConfig(**QUERIES),
}


def adapted(base, config=None):
    model = peft.get_peft_model(
        without_ddpx.load(LLAMA, base), copy.deepcopy(config) or peft.LoraConfig(**QUERIES)
    )
    return perturb(model, BATCH)


def assert_gives_the_logits(folder, model):
    assert without_ddpx.fault(LLAMA, folder, BATCH, without_ddpx.logits(model, BATCH).detach()) is None


def test_a_seeded_few_of_the_zoo_export_to_their_own_libraries(tmp_path):
    names = [
        random.Random(0).choice([name for name in exports.MODELS if name.startswith(library)])
        for library in ("transformers/", "timm/")
    ]
    # Fused experts, and a head that scales its input if it is tied.
    faults = exports.check([*names, "transformers/qwen3_moe", "transformers/t5"], tmp_path, apart=False)
    assert len(faults) >= 14 and not any(faults.values()), faults


@pytest.mark.parametrize("kind", ADAPTERS)
@pytest.mark.parametrize("lora", ["merge", "adapter"])
def test_each_kind_of_adapter_exports(base, kind, lora):
    model = adapted(base, ADAPTERS[kind])
    weights.export(save_checkpoint(model, "last.ckpt"), "out", lora=lora)
    assert_gives_the_logits("out", model)


def test_a_head_that_merging_unties_says_so_and_fits_no_tied_model(base):
    for name, targets in (("tied", ["q_proj"]), ("untied", ["lm_head"])):
        weights.export(adapted(base, peft.LoraConfig(target_modules=targets)), name)
        is_tied = json.loads(Path(name, "config.json").read_text())["tie_word_embeddings"]
        assert is_tied == (name == "tied") == ("lm_head.weight" not in load_file(f"{name}/model.safetensors"))
    with pytest.raises(DDPXError, match="Tied in the model, and different here"):
        weights.load(without_ddpx.load(LLAMA, base), "untied")


def test_a_learned_prompt_exports_as_an_adapter_alone(base):
    model = adapted(base, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(DDPXError, match=r"cannot be merged.*lora=adapter"):
        weights.export(save_checkpoint(model, "last.ckpt"), "out")
    weights.export("last.ckpt", "out", lora="adapter")
    assert_gives_the_logits("out", model)


def test_adapters_in_a_class_of_the_users_own_merge():
    from transformers.pytorch_utils import Conv1D

    def build():
        return nn.Sequential(nn.Embedding(9, 4), Conv1D(4, 4), nn.Linear(4, 4), nn.LayerNorm(4))

    config, batch = (
        peft.LoraConfig(target_modules=list("012"), modules_to_save=["3"]),
        {"input": torch.arange(9)},
    )
    model = perturb(peft.inject_adapter_in_model(config, build()), batch)
    weights.export(Holder(model), "memory://own")
    weights.load(plain := build(), "memory://own")
    storage.remove_tree(storage.at("memory://own"))
    assert_close(plain(**batch), model(**batch))


def test_published_weights_start_a_model_that_has_adapters(base):
    source = perturb(without_ddpx.load(LLAMA, base), BATCH)
    weights.export(source, "source")
    model = peft.get_peft_model(without_ddpx.load(LLAMA, base), copy.deepcopy(ADAPTERS["modules to save"]))
    weights.load(model, "source")
    assert_gives_the_logits("source", model)


def held(path):
    return [name for name in torch.load(path)["state_dict"] if "lora_" not in name]


def test_a_checkpoint_leaves_out_only_what_the_base_still_has(base):
    weights.store_changes(holder := Holder(model := adapted(base)))

    def save():
        holder.on_save_checkpoint(checkpoint := {"state_dict": holder.state_dict()})
        torch.save(checkpoint, "last.ckpt")
        return held("last.ckpt")

    assert save() == []
    model.get_base_model().model.norm.weight.data[0] += 0.5
    assert save() == ["model.base_model.model.model.norm.weight"]
    with pytest.raises(DDPXError, match=r"cannot hold these weights.*model.norm.weight. Use lora=merge"):
        weights.export("last.ckpt", "out", lora="adapter")
    weights.export("last.ckpt", "out")
    assert_gives_the_logits("out", model)

    tensors = load_file(base / "model.safetensors")
    tensors["model.layers.0.mlp.up_proj.weight"] = tensors["model.layers.0.mlp.up_proj.weight"] * 2
    save_file(tensors, base / "model.safetensors.new")
    os.replace(base / "model.safetensors.new", base / "model.safetensors")
    assert [name.split(".")[-2] for name in save()] == ["up_proj", "norm"]
    shutil.rmtree(base)
    assert len(save()) == len([name for name in holder.state_dict() if "lora_" not in name])


def test_a_base_that_was_never_saved_is_stored(base):
    unsaved = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(base))
    model = perturb(peft.get_peft_model(unsaved, peft.LoraConfig(**QUERIES)), BATCH)
    save_checkpoint(model, "last.ckpt")
    shutil.rmtree(base)
    weights.export("last.ckpt", "out")
    assert_gives_the_logits("out", model)


def test_a_base_that_is_gone_or_differs_is_named_and_a_copy_serves(base, capsys):
    save_checkpoint(model := adapted(base), "last.ckpt")
    base.rename("moved")
    with pytest.raises(
        DDPXError, match=f"needs its base model.*{base}: there is no such folder.*base=FOLDER"
    ):
        weights.export("last.ckpt", "out")
    perturb(without_ddpx.load(LLAMA, "moved"), BATCH).save_pretrained(base)
    with pytest.raises(DDPXError, match=f"{base}: its .*weight differs"):
        weights.export("last.ckpt", "out")
    weights.export("last.ckpt", "rescued", lora="adapter")
    assert "will not load as it was trained" in capsys.readouterr().err
    for lora in ("merge", "adapter"):
        assert export.main(["checkpoint=last.ckpt", f"to={lora}", f"lora={lora}", "base=moved"]) == 0
        assert_gives_the_logits(lora, model)


def test_of_several_models_the_trained_one_is_exported_unless_another_is_named(base):
    module = nn.ModuleDict({name: without_ddpx.load(LLAMA, base) for name in ("model", "policy")})
    perturb(module.policy, BATCH)
    with pytest.raises(DDPXError, match=r"model=critic names nothing.* has model, policy"):
        weights.export(module, "out", model="critic")
    with pytest.raises(DDPXError, match=r"several models. Name one with model=one or model=other"):
        weights.export(nn.ModuleDict({"one": module.model, "other": module.policy}), "out")
    module.model.requires_grad_(False)
    module["value"] = nn.Linear(16, 1)
    weights.export(module, "out")
    assert_gives_the_logits("out", module.policy)
    assert_close(load_file("out/rest/model.safetensors"), dict(module.value.state_dict(prefix="value.")), 0)
    weights.export(module, "reference", model="model")
    assert_gives_the_logits("reference", module.model)


@pytest.mark.parametrize(
    ("frozen", "names"), [((2, 2), {"weight"}), ((3, 2), {"first.weight", "last.weight"})]
)
def test_a_frozen_copy_is_another_model_and_a_frozen_layer_is_not(tmp_path, frozen, names):
    first, last = nn.Linear(*frozen, bias=False).requires_grad_(False), nn.Linear(2, 2, bias=False)
    assert load_file(weights.export(nn.ModuleDict({"first": first, "last": last}), tmp_path)).keys() == names


def test_generate_stops_at_each_token_that_was_taught(base):
    model = without_ddpx.load(LLAMA, base)
    own, taught = model.generation_config.eos_token_id, int(model.generate(**BATCH, max_new_tokens=1)[0, -1])
    weights.export(model, "out", data=SimpleNamespace(stop_tokens=[taught]))
    loaded = without_ddpx.load(LLAMA, "out")
    assert loaded.generation_config.eos_token_id == [own, taught]
    assert loaded.generate(**BATCH, max_new_tokens=5)[0, 12:].tolist() == [taught]


def test_image_models_export_with_the_size_and_the_classes_of_the_data(tmp_path):
    data = SimpleNamespace(classes=["cat", "dog"], image_size=40)
    weights.export(
        timm.create_model("test_resnet", num_classes=2, stem_width=8), tmp_path / "timm", data=data
    )
    settings = without_ddpx.load("timm", tmp_path / "timm").pretrained_cfg
    assert (settings["input_size"], settings["label_names"]) == ((3, 40, 40), data.classes)
    config = transformers.ResNetConfig(depths=[1], hidden_sizes=[8], num_labels=2)
    for kind in ("ConvNext", "Bit", "ViT"):
        model = transformers.ResNetForImageClassification(config)
        model.processor = getattr(transformers, f"{kind}ImageProcessor")()
        weights.export(model, folder := tmp_path / kind, data=data)
        images = transformers.AutoImageProcessor.from_pretrained(folder)(
            torch.zeros(3, 90, 70), return_tensors="pt"
        )
        assert images["pixel_values"].shape == (1, 3, 40, 40), kind
        assert transformers.AutoConfig.from_pretrained(folder).id2label == {0: "cat", 1: "dog"}


@pytest.mark.parametrize("moment", [0, 1, 2, 6, 7])
def test_an_export_that_was_killed_runs_again(base, moment):
    """Before and after its marker gets its name, in a config, and before and after the weights get theirs."""
    save_checkpoint(model := without_ddpx.load(LLAMA, base), "last.ckpt")
    calls = iter(range(100))

    def killing(function):
        def call(*args, **kwargs):
            result = function(*args, **kwargs)
            if next(calls) == moment:
                os.kill(os.getpid(), signal.SIGKILL)
            return result

        return call

    if not (child := os.fork()):
        try:
            signal.alarm(60)
            torch.set_num_threads(1)
            os.fsync, os.replace = killing(os.fsync), killing(os.replace)
            weights.export("last.ckpt", "out")
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    Path("out/notes.txt").write_text("mine")
    with pytest.raises(DDPXError, match="not empty"):
        weights.export("last.ckpt", "out")
    Path("out/notes.txt").unlink()
    weights.export("last.ckpt", "out")
    assert sorted(os.listdir("out")) == ["config.json", "generation_config.json", "model.safetensors"]
    assert_gives_the_logits("out", model)
