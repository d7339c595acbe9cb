"""`debug=data`: print rows as the model gets them, and train nothing."""

import itertools
import os
import sys

from ddpx.cli.config.schema import Config
from ddpx.errors import DDPXError


def show_rows(config: Config, count: int) -> None:
    # Imported here, since the command otherwise leaves torch to its ranks.
    from ddpx.cli.config import build
    from ddpx.recipes.data import RecipeData

    sys.path[:0] = filter(None, [config.recipe_folder, os.getcwd()])
    data = build.build_data(config)
    if not hasattr(data, "previews"):
        raise DDPXError("debug=data needs a data module with a method previews(), which yields a text a row.")
    if isinstance(data, RecipeData):
        data.load(1)
    for text in itertools.islice(data.previews(), count):
        print(text, end="\n\n")
