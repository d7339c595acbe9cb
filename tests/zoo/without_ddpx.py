"""Load exports as someone without ddpx would. The script takes a file of cases, and one for the faults."""

import json
import sys
import warnings
from pathlib import Path

if __name__ == "__main__":
    sys.modules.update(ddpx=None, torch_xla=None)

import torch

# Of the largest logit.
TOLERANCE = 1e-4


def load(kind, folder):
    """`kind` is "timm" or a class of transformers. Every weight must be in the folder, and be used."""
    if (adapter := Path(folder, "adapter_config.json")).exists():
        import peft

        base = load(kind, json.loads(adapter.read_text())["base_model_name_or_path"])
        return peft.PeftModel.from_pretrained(base, folder)
    if kind == "timm":
        import timm

        return timm.create_model(f"local-dir:{folder}", pretrained=True)
    import transformers

    model, found = getattr(transformers, kind).from_pretrained(folder, output_loading_info=True)
    assert not any(found.values()), found
    return model


def logits(model, batch):
    output = model.eval()(**batch)
    return output if isinstance(output, torch.Tensor) else next(v for k, v in output.items() if "logits" in k)


@torch.no_grad()
def error(model, batch, expected):
    return float((logits(model, batch) - expected).abs().max() / expected.abs().max())


def fault(kind, folder, batch, expected):
    try:
        found = error(load(kind, folder), batch, expected)
    except Exception as failure:
        return f"loading it: {type(failure).__name__}: {failure}"[:300]
    return None if found < TOLERANCE else f"its logits are off by {found:.2g} of the largest"


if __name__ == "__main__":
    import transformers

    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    faults = {key: fault(**each) for key, each in torch.load(sys.argv[1]).items()}
    Path(sys.argv[2]).write_text(json.dumps(faults))
