"""Write a run's weights for others to load.

    python -m ddpx.export run=FOLDER to=FOLDER [checkpoint=last|best|PATH] [lora=merge|adapter]

`to` gets model.safetensors, and for a Hugging Face or timm model all else that `from_pretrained` or
`create_model` needs. Either folder may be a URL, with storage_options.KEY=VALUE.
"""

import sys
from collections.abc import Sequence

from ddpx import storage
from ddpx.cli import saved_run
from ddpx.cli.checks import suggestion
from ddpx.errors import DDPXError

_KEYS = ("run", "checkpoint", "to", "lora")


def _export(given: Sequence[str]) -> None:
    own, others = saved_run.split_arguments(given, _KEYS)
    for key in others:
        raise DDPXError(f"{key} is not a key of this command.{suggestion(key, _KEYS)}")
    if own.get("lora", "merge") not in ("merge", "adapter"):
        raise DDPXError(f"lora={own['lora']} is neither merge nor adapter.")
    if "to" not in own:
        raise DDPXError("Name the folder to write with to=FOLDER.")
    run, target = saved_run.SavedRun.find(own.get("run"), own.get("checkpoint")), storage.at(own["to"])
    if target.is_file() or storage.children(target):
        raise DDPXError(f"to={target} is not empty. Name a new folder, or remove that one.")
    from ddpx.cli import exporting  # Imports torch.

    written = storage.again_if_replaced(lambda: exporting.write(run, target, own.get("lora")))
    print(f"Wrote {written} from {run.checkpoint}.")


def main(arguments: Sequence[str] | None = None) -> int:
    return saved_run.run_command(_export, arguments, __doc__)


if __name__ == "__main__":
    sys.exit(main())
