"""`ddpx.lightning` again, on the `pytorch_lightning` package.

That package is a renamed copy of `lightning.pytorch`, and shares no class with it. So its Trainer needs a
strategy and plugins of its own, which are made the same way: from the same source, with other names.
"""

import importlib.abc
import importlib.machinery
import importlib.util
import re
import sys
import types
from pathlib import Path
from typing import Any

_SOURCES = Path(__file__).parents[1] / "lightning"
_RENAMED = {
    "ddpx.lightning": __name__,
    "lightning.pytorch": "pytorch_lightning",
    "lightning.fabric": "lightning_fabric",
}
_NAMES = re.compile(rf"\b({'|'.join(map(re.escape, _RENAMED))})\b")


class _Loader(importlib.machinery.SourceFileLoader):
    def get_code(self, fullname: str) -> types.CodeType:
        """Not from the file's cached code, which is the original's."""
        source = _NAMES.sub(lambda found: _RENAMED[found[0]], self.get_source(fullname) or "")
        return compile(source, self.path, "exec", dont_inherit=True)


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> Any:
        package, _, name = fullname.rpartition(".")
        if package != __name__ or not (file := _SOURCES / f"{name}.py").exists():
            return None
        return importlib.util.spec_from_file_location(fullname, file, loader=_Loader(fullname, str(file)))


sys.meta_path.append(_Finder())
