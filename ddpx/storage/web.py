"""fsspec's client for `http(s)://`, corrected where it misreads a server's answers."""

from typing import Any

import aiohttp
from fsspec.asyn import sync_wrapper
from fsspec.implementations.http import HTTPFileSystem


class WebFileSystem(HTTPFileSystem):
    def __init__(self, **options: Any) -> None:
        # A range of a compressed answer cannot be read.
        options["headers"] = {"Accept-Encoding": "identity"} | options.get("headers", {})
        # aiohttp would end any transfer after five minutes, however well it goes.
        options.setdefault("timeout", aiohttp.ClientTimeout(total=None))
        super().__init__(**options)

    async def _info(self, url: str, **options: Any) -> dict[str, Any]:
        """The parent reports every failure as a missing file."""
        try:
            return await super()._info(url, **options)
        except FileNotFoundError as error:
            raise error.__cause__ or error from None

    async def _has_ranges(self, url: str) -> bool:
        """A server may ignore `Range`, and the parent takes its whole file for the range."""
        options = self.kwargs | {"headers": self.kwargs["headers"] | {"Range": "bytes=0-0"}}
        async with (await self.set_session()).get(self.encode_url(url), **options) as response:
            response.raise_for_status()
            return response.status == 206

    has_ranges = sync_wrapper(_has_ranges)
