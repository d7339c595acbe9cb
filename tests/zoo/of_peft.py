"""peft's adapters, on models of transformers."""

from dataclasses import replace

import peft

from tests.zoo import of_transformers


def _lora(name, **options):
    base = of_transformers.MODELS[name]
    return replace(base, build=lambda: peft.get_peft_model(base.build(), peft.LoraConfig(r=4, **options)))


MODELS = {
    "lora-llama": _lora("llama", task_type="CAUSAL_LM", target_modules="all-linear"),
    "lora-roberta": _lora("roberta", task_type="SEQ_CLS"),
    "dora-gpt2": _lora("gpt2", task_type="CAUSAL_LM", use_dora=True, fan_in_fan_out=True),
}
