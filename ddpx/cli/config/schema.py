"""The type and range of every config key. The defaults are in `conf/`."""

import dataclasses
import os
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    create_model,
    model_serializer,
)

from ddpx.lightning.options import StrategyOptions

FORMAT_VERSION = 1
# Keys that stored runs may have, each with what to tell someone who still sets it.
REMOVED = {
    "pure_steps": "pure_steps was removed: delete it from your command or recipe. Steps are replayed "
    "wherever that is safe, and strategy.replay=true or false overrides that."
}


def _spelt_out(name: Any) -> Any:
    if isinstance(name, bool | float):  # Hydra has lost its spelling.
        raise ValueError("should be in quotes, as in \"data.classes=['FALSE','TRUE']\"")
    return name


def _absolute(path: str) -> str:
    return path if "://" in path else os.path.abspath(os.path.expanduser(path))


def _absolute_if_folder(name: str) -> str:
    """A model's or tokenizer's folder, as against a name that a library or the hub knows."""
    scheme = "local-dir:" if name.startswith("local-dir:") else ""  # timm's.
    folder = _absolute(name.removeprefix(scheme))
    files = (
        os.path.join(folder, each) for each in ("config.json", "tokenizer_config.json", "tokenizer.json")
    )
    return scheme + folder if any(map(os.path.isfile, files)) else name


def _listed(value: Any) -> Any:
    return value if value is None or isinstance(value, list) else [value]


Count = Annotated[int, Field(gt=0)]
Natural = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Portion = Annotated[float, Field(gt=0, le=1)]
# Hydra reads a folder named 2024 as a number.
Text = Annotated[str, Field(min_length=1), BeforeValidator(lambda v: str(v) if type(v) is int else v)]
ClassName = Annotated[Text, BeforeValidator(_spelt_out)]
Location = Annotated[Text, AfterValidator(_absolute)]
Pretrained = Annotated[Text, AfterValidator(_absolute_if_folder)]
Target = dict[str, Any]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, defer_build=True)


class Metric(Section):
    name: str | None
    mode: Literal["min", "max"]


class Trainer(Section):
    """Any other key is checked against the signature of Lightning's."""

    model_config = ConfigDict(extra="allow")

    devices: Count | Literal["auto"]
    num_nodes: Count | Literal["auto"]
    precision: Literal["32-true", "bf16-mixed", "bf16-true", "16-mixed"]
    max_epochs: Count | Literal[-1]
    max_steps: Count | Literal[-1]
    accumulate_grad_batches: Count
    gradient_clip_val: Positive | None
    sync_batchnorm: bool
    limit_train_batches: Count | Portion | None
    limit_val_batches: Natural | Portion | None
    limit_test_batches: Natural | Portion | None
    check_val_every_n_epoch: Count | None
    val_check_interval: Count | Portion | None
    log_every_n_steps: Count
    enable_progress_bar: bool


class Config(Section):
    format_version: Literal[1]
    seed: Annotated[int, Field(ge=0, lt=2**32)]
    device: Literal["auto", "cpu", "tpu", "gpu"]
    resume: Literal["auto"] | Location | None
    checkpoint_every_n_steps: Count | None
    lr_batch_size: Count | None
    metric: Metric
    trainer: Trainer
    strategy: dict[str, Any]
    task: Target
    model: Target | None = None
    data: Target | None = None
    optimizer: Target | None = None
    scheduler: Target | None = None
    logger: dict[str, Target] = {}
    callbacks: dict[str, Target]
    run_dir: Location | None = None
    # They may be secrets, so they are in nothing that is saved or logged.
    storage_options: dict[str, Any] = Field({}, exclude=True)
    init_from: Location | None = None
    freeze: Annotated[list[Text] | None, BeforeValidator(_listed)] = None
    keep_best: bool = True
    show_rows: Count | None = None
    whole_checkpoints: bool = False
    export_at_end: bool = False
    peak_flops: Positive | None = None
    # Where the user's recipe file lay, and so its code.
    recipe_folder: Location | None = None

    def locations(self) -> list[object]:
        """The values that may be URLs."""
        others = self.run_dir, self.resume, self.init_from, self.strategy.get("cache_dir")
        return [*others, *(self.data or {}).values()]

    @model_serializer(mode="wrap")
    def _as_given(self, serialize: Any) -> dict[str, Any]:
        """A config that an earlier release saved gains no keys."""
        return {key: value for key, value in serialize(self).items() if key in self.model_fields_set}


class _Ddp(Section):
    bucket_cap_mb: Positive
    find_unused_parameters: bool
    timeout: Positive


# The strategy's options whose type on the command line is narrower than in Python.
_NARROWER: dict[str, Any] = {
    **dict.fromkeys(("bucket_cap_mb", "timeout"), Positive),
    **dict.fromkeys(("zero_group_size", "fsdp_group_size"), Count | None),
    **dict.fromkeys(("hlo_dir", "profile_dir", "cache_dir"), Location | None),
    "backend": Literal["auto", "xla", "native", "eager"],
    "pad_to_buckets": bool | list[Count],
    "fsdp_blocks": list[Text] | None,
    "activation_checkpointing": bool | list[Text],
}
_OPTIONS: dict[str, Any] = {
    each.name: (_NARROWER.get(each.name, each.type), each.default)
    for each in dataclasses.fields(StrategyOptions)
}
_Ddpx = create_model("_Ddpx", __base__=Section, **_OPTIONS)


class _Optimizer(Section):
    lr: NonNegative
    weight_decay: NonNegative = 0.0


class _Sgd(_Optimizer):
    momentum: Fraction = 0.0
    nesterov: bool = False


class _Adam(_Optimizer):
    betas: Annotated[list[Fraction], Field(min_length=2, max_length=2)] = [0.9, 0.999]
    eps: NonNegative = 1e-8
    amsgrad: bool = False


class _Schedule(Section):
    warmup: Fraction
    total_steps: Count | None


class _StepSchedule(_Schedule):
    stages: Count
    gamma: Portion


class _SmallModel(Section):
    width: Count
    dropout: Fraction


class _NamedModel(Section):
    name: Text


class _LanguageModel(Section):
    name: Pretrained


class _LargeModel(_LanguageModel):
    layers: Count | None = None


class _PretrainedImages(Section):
    pretrained: Pretrained


class _PretrainedLM(_LanguageModel):
    lora_rank: Count | None = None
    lora_alpha: Positive | None = None
    lora_dropout: Fraction = 0.0
    lora_targets: list[Text] | None = None


class _Data(Section):
    batch_size: Count
    num_workers: Natural = 0


class _RootedData(_Data):
    root: Location | None


class _SplitData(_RootedData):
    val: Location | None = None


class _ImageFolder(_SplitData):
    image_size: Annotated[int, Field(ge=4)]
    classes: list[str] | None = None
    min_crop: Portion = 0.08
    flip: bool = True
    rand_augment: Annotated[int, Field(ge=0, le=30)] | None = None
    erasing: Annotated[float, Field(ge=0, le=1)] = 0.0
    mixup: NonNegative = 0.0
    cutmix: NonNegative = 0.0


class _LabelledTexts(_SplitData):
    val_fraction: Annotated[float, Field(gt=0, le=0.5)]
    text_column: Text
    pair_column: Text | None
    label_column: Text
    classes: Annotated[list[ClassName], Field(min_length=2, max_length=5000)] | None = None
    trained_classes: list[str] | None = None
    tokenizer: Pretrained
    sequence_length: Annotated[int, Field(ge=2)]


class _PackedText(_SplitData):
    tokenizer: Pretrained
    sequence_length: Annotated[int, Field(ge=2)]
    val_fraction: Annotated[float, Field(gt=0, lt=1)]


class _Stream(_SplitData):
    dataset: Text | None
    subset: Text | None
    val_fraction: Annotated[float, Field(gt=0, le=0.5)]


class _Documents(_Stream):
    tokenizer: Pretrained
    chat_template: Location | None
    text_column: Text
    columns: dict[str, Text | None] | None = None
    sequence_length: Annotated[int, Field(ge=2)]


class _ImageStream(_Stream):
    classes: Count
    image_size: Annotated[int, Field(ge=4)]


class _Classify(Section):
    label_smoothing: Fraction = 0.0
    ema_decay: Annotated[float, Field(gt=0, lt=1)] | None = None


STRATEGIES: dict[str, type[Section]] = {"ddp": _Ddp, "ddpx": _Ddpx}

# Any other `_target_` is checked against its signature, once the job has imported it.
TARGETS: dict[str, type[Section]] = {
    "torch.optim.SGD": _Sgd,
    "torch.optim.Adam": _Adam,
    "torch.optim.AdamW": _Adam,
    "ddpx.recipes.schedules.constant": _Schedule,
    "ddpx.recipes.schedules.cosine": _Schedule,
    "ddpx.recipes.schedules.step": _StepSchedule,
    "ddpx.recipes.models.convnet": _SmallModel,
    "ddpx.recipes.models.small_resnet": _SmallModel,
    "ddpx.recipes.models.torchvision_classifier": _NamedModel,
    "ddpx.recipes.causal_lm.pretrained": _LanguageModel,
    "ddpx.recipes.large_lm.language_model": _LargeModel,
    "ddpx.recipes.large_lm.TextOrNoise": _PackedText,
    "ddpx.recipes.pretrained.image_classifier": _PretrainedImages,
    "ddpx.recipes.finetune.pretrained_lm": _PretrainedLM,
    "ddpx.recipes.documents.Documents": _Documents,
    "ddpx.recipes.image_stream.ImageStream": _ImageStream,
    "ddpx.recipes.arrays.Digits": _Data,
    "ddpx.recipes.arrays.FashionMNIST": _RootedData,
    "ddpx.recipes.image_folder.ImageFolder": _ImageFolder,
    "ddpx.recipes.text.PackedText": _PackedText,
    "ddpx.recipes.labelled_texts.LabelledTexts": _LabelledTexts,
    "ddpx.recipes.text_classify.text_classifier": _LanguageModel,
    "ddpx.recipes.classify.Classify": _Classify,
}
