"""`python -m ddpx.train [OVERRIDES]`: train a recipe, or sweep over several with `-m`."""

import argparse
import sys

import hydra
from hydra.core.utils import env_override
from omegaconf import OmegaConf

from ddpx.cli import command, supervise
from ddpx.cli.config import arguments, compose, hiding, placement, recipe_files
from ddpx.cli.sweeps.sweep import SweepStart
from ddpx.patches import Changes


def _run_hydra() -> None:
    application = hydra.main(config_path=f"pkg://{compose.MODULE}", config_name="config", version_base="1.3")
    # Hydra would print a traceback for some errors; this has it raise them all instead.
    with compose.plain_errors(), env_override({"HYDRA_FULL_ERROR": "1"}), Changes() as changes:
        # From Python 3.14 on, argparse refuses the object that Hydra 1.3 gives it as a help text.
        changes.set(argparse.ArgumentParser, "_check_help", lambda parser, action: None)
        application(command.run)()


def main() -> int:
    hiding.on_screen()
    sys.argv[1:] = map(arguments.as_override, sys.argv[1:])
    recipe_files.register()
    OmegaConf.register_new_resolver("run_name", placement.run_name, use_cache=True, replace=True)
    OmegaConf.register_new_resolver("local_folder", placement.local_folder, use_cache=True, replace=True)
    try:
        status = supervise.exit_status(_run_hydra)
    finally:
        with SweepStart.claim:
            is_complete = not SweepStart.started or SweepStart.started.finish()
    return status or int(not is_complete)


if __name__ == "__main__":
    sys.exit(main())
