"""Write a run's weights for others to load.

    python -m ddpx.export run=FOLDER to=FOLDER [checkpoint=last|best|PATH] [lora=merge|adapter]
                          [model=NAME] [base=FOLDER]

`to` gets model.safetensors, and for a Hugging Face or timm model all else that `from_pretrained` or
`create_model` needs. Either folder may be a URL, with storage_options.KEY=VALUE. Of a sweep's folder, the
best job is taken. `model` names one of the module's models, and `base` is where a LoRA run's base is now.
"""

import sys
from collections.abc import Sequence
from typing import Any

from ddpx.cli import saved_run
from ddpx.cli.config.checks import suggestion
from ddpx.errors import DDPXError

_OPTIONS = ("lora", "model", "base")
_KEYS = ("run", "checkpoint", "to", *_OPTIONS)


def _export(given: Sequence[str]) -> None:
    own, others = saved_run.split_arguments(given, _KEYS)
    for key in others:
        raise DDPXError(f"{key} is not a key of this command.{suggestion(key, _KEYS)}")
    if "to" not in own:
        raise DDPXError("Name the folder to write with to=FOLDER.")
    run = saved_run.SavedRun.find(own.get("run"), own.get("checkpoint"))
    from ddpx import weights  # Imports torch.

    options: dict[str, Any] = {key: own.get(key) for key in _OPTIONS}
    written = weights.export(run.checkpoint, own["to"], model_config=run.model_config(), **options)
    print(f"Wrote {written} from {run.checkpoint}.")


def main(arguments: Sequence[str] | None = None) -> int:
    return saved_run.run_command(_export, arguments, __doc__)


if __name__ == "__main__":
    sys.exit(main())
