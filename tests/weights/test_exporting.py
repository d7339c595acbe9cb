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
from ddpx.recipes import causal_lm
from ddpx.recipes.image_folder import ImageFolder, square_crop
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn

from ddpx import DDPXError, export, storage, weights
from ddpx.weights import adapter_state, values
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
    "tied": peft.LoraConfig(r=2, target_modules=["q_proj", "embed_tokens"], ensure_weight_tying=True),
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
    if lora == "adapter":
        weights.load(Holder(other := adapted(base, ADAPTERS[kind])), "out")
        assert_gives_the_logits("out", other)


@pytest.mark.parametrize("kind", ["dora", "modules to save", "tokens"])
@pytest.mark.parametrize("state", ["merge_adapter", "disable_adapter_layers"])
def test_a_frozen_module_with_idle_adapters_exports_what_it_computes(base, kind, state):
    getattr((model := adapted(base, ADAPTERS[kind])).base_model, state)()
    weights.export(module := Holder(model).requires_grad_(False), "out")
    assert_gives_the_logits("out", model)
    with pytest.raises(DDPXError, match="merged or disabled"):
        weights.export(module, "adapter", lora="adapter")


def test_the_scored_weights_of_merged_adapters_are_kept_unmerged(base):
    before = copy.deepcopy((model := adapted(base)).state_dict())
    model.merge_adapter()
    merged = copy.deepcopy(model.state_dict())
    assert_close(values.copied_state(model, True), before)
    assert_close(model.state_dict(), merged)


@pytest.mark.parametrize("kind", ["dora", "tied", "ia3"])
def test_a_checkpoint_of_merged_adapters_counts_them_once(base, kind):
    expected = without_ddpx.logits(model := adapted(base, ADAPTERS[kind]), BATCH).detach()
    model.merge_adapter()
    merged = copy.deepcopy(model.state_dict())
    save_checkpoint(model, "last.ckpt")
    assert_close(model.state_dict(), merged)
    for lora in ("merge", "adapter"):
        weights.export("last.ckpt", lora, lora=lora)
        assert without_ddpx.fault(LLAMA, lora, BATCH, expected) is None
    weights.export("last.ckpt", "with_module", module=Holder(model))
    assert without_ddpx.fault(LLAMA, "with_module", BATCH, expected) is None
    for is_merged in (False, True):
        started, resumed = (adapted(base, ADAPTERS[kind]) for _ in range(2))
        if is_merged:
            started.merge_adapter()
            resumed.merge_adapter()
        weights.load(started, "last.ckpt")
        assert started.get_model_status().merged_adapters == ["default"] * is_merged
        if is_merged:
            started.unmerge_adapter()
        weights.store_changes(holder := Holder(resumed))
        holder.on_load_checkpoint(checkpoint := torch.load("last.ckpt"))
        holder.load_state_dict(checkpoint["state_dict"])
        for each in (started, resumed):
            assert_close(without_ddpx.logits(each, BATCH), expected, 1e-4)


def test_an_average_beside_merged_weights_is_saved_as_it_is(base):
    module = Holder(model := adapted(base))
    unmerged = copy.deepcopy(module.state_dict())
    average = {name: each / 2 for name, each in unmerged.items()}
    model.merge_adapter()
    adapter_state.on_save(module, checkpoint := {"state_dict": average, "current": module.state_dict()})
    assert_close(checkpoint["state_dict"], {name: each / 2 for name, each in unmerged.items()}, 0)
    assert_close(checkpoint["current"], unmerged)


def test_the_checkpoint_of_a_users_own_trainer_records_its_scale(base, capsys):
    module = Holder(model := adapted(base, peft.LoraConfig(**QUERIES, lora_alpha=32)))
    module.on_save_checkpoint = lambda checkpoint: None
    weights.store_changes(module, whole=True)
    module.on_save_checkpoint(checkpoint := {"state_dict": module.state_dict()})
    torch.save(checkpoint, "own.ckpt")
    with pytest.raises(DDPXError, match="with lora_alpha=32, and the model has lora_alpha=8"):
        weights.load(other := Holder(adapted(base)), "own.ckpt")
    weights.export("own.ckpt", "out", module=other)
    assert_gives_the_logits("out", model)
    weights.load(other, base)
    assert "scale" not in capsys.readouterr().err
    torch.save(module.state_dict(), "bare.pt")
    weights.load(other, "bare.pt")
    assert "does not record its adapters' scale" in capsys.readouterr().err


def test_adapters_start_no_model_that_would_scale_them_otherwise(base):
    save_checkpoint(model := adapted(base, peft.LoraConfig(**QUERIES, lora_alpha=32)), "last.ckpt")
    model.save_pretrained("adapter")
    for source in ("last.ckpt", "adapter", "adapter/adapter_model.safetensors"):
        with pytest.raises(DDPXError, match="with lora_alpha=32, and the model has lora_alpha=8"):
            weights.load(Holder(adapted(base)), source)
        weights.load(other := adapted(base, peft.LoraConfig(**QUERIES, lora_alpha=32)), source)
        assert_gives_the_logits("adapter", other)
    other.base_model.model.model.layers[0].self_attn.q_proj.set_scale("default", 0.5)
    with pytest.raises(DDPXError, match=r"scale of .*q_proj"):
        weights.load(other, "last.ckpt")
    with pytest.raises(DDPXError, match=r"with lora_alpha=1\.0,"):
        weights.load(Holder(adapted(base)), Path(__file__).parent / "format_1/checkpoints/best.ckpt")
    with pytest.raises(DDPXError, match="is an adapter, and the model has none"):
        weights.load(without_ddpx.load(LLAMA, base), "adapter")
    with pytest.raises(
        DDPXError, match=rf"={base} init_from=adapter .*alpha=32 model.lora_targets=\[q_proj\]"
    ):
        causal_lm.pretrained(name="adapter", spec=8)


def test_a_base_with_another_config_takes_no_adapter(base):
    save_checkpoint(model := adapted(base), "last.ckpt")
    config = json.loads((file := base / "config.json").read_text())
    file.write_text(json.dumps(config | {"rms_norm_eps": 0.1}))
    with pytest.raises(DDPXError, match=r"now has rms_norm_eps=0.1 \(was 1e-06\)"):
        weights.export("last.ckpt", "out", lora="adapter")
    weights.export("last.ckpt", "out")
    assert_gives_the_logits("out", model)
    del config["mlp_bias"]  # As an earlier release of transformers would write it.
    file.write_text(json.dumps(config | {"transformers_version": "4.0.0"}))
    weights.export("last.ckpt", "adapter", lora="adapter")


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


@pytest.mark.parametrize("size", [32, 64])
def test_an_export_prepares_an_image_as_validation_did(tmp_path, size):
    noise = torch.randint(256, (9, 12, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    (image := Image.fromarray(noise.numpy()).resize((120, 90))).save(file := tmp_path / "image.png")
    data = ImageFolder(root=None, batch_size=1, num_workers=0, image_size=size)
    scored = square_crop(str(file), size, None) / 255
    config = transformers.ResNetConfig(depths=[1], hidden_sizes=[8])
    for kind in ("timm", "ViT", "ConvNext", "MobileViT"):
        if kind == "timm":
            model = timm.create_model("test_resnet")
        else:
            model = transformers.ResNetForImageClassification(config)
            model.processor = getattr(transformers, f"{kind}ImageProcessor")()
        model.normalization = [0.5] * 3, [0.25] * 3
        weights.export(model, folder := tmp_path / kind, data=data)
        if kind == "timm":
            settings = timm.data.resolve_data_config(
                model=without_ddpx.load("timm", folder), use_test_size=True
            )
            pixels = timm.data.create_transform(**settings)(image)
        else:
            pixels = transformers.AutoImageProcessor.from_pretrained(folder)(image)["pixel_values"][0]
        # Pillow and torch round differently, by one level.
        assert (pixels * 0.25 + 0.5 - scored).abs().max() < 1.5 / 255, kind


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
