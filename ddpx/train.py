"""`python -m ddpx.train [OVERRIDES]`: train a recipe, or sweep over several with `-m`."""

import argparse
import signal
import sys

import hydra
from hydra.core.utils import env_override
from omegaconf import OmegaConf

from ddpx.cli import command
from ddpx.cli.config import arguments, compose, hiding, placement, recipe_files
from ddpx.cli.supervise import Stopped
from ddpx.cli.sweeps.sweep import SweepStart
from ddpx.errors import DDPXError
from ddpx.patches import Changes


def main() -> int:
    hiding.on_screen()
    sys.argv[1:] = map(arguments.as_override, sys.argv[1:])
    recipe_files.register()
    OmegaConf.register_new_resolver("run_name", placement.run_name, use_cache=True, replace=True)
    OmegaConf.register_new_resolver("local_folder", placement.local_folder, use_cache=True, replace=True)
    run = hydra.main(config_path=f"pkg://{compose.MODULE}", config_name="config", version_base="1.3")(
        command.run
    )
    status = 0
    try:
        # Hydra would print a traceback for some errors; this has it raise them all instead.
        with compose.plain_errors(), env_override({"HYDRA_FULL_ERROR": "1"}), Changes() as changes:
            # From Python 3.14 on, argparse refuses the object that Hydra 1.3 gives it as a help text.
            changes.set(argparse.ArgumentParser, "_check_help", lambda parser, action: None)
            run()
    except (DDPXError, command.Failed) as error:
        print(f"error: {error}", file=sys.stderr)
        status = 1
    except Stopped as stop:
        status = 128 + stop.number
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    finally:
        with SweepStart.claim:
            if SweepStart.started and not SweepStart.started.finish():
                status = status or 1
    return status


if __name__ == "__main__":
    sys.exit(main())
