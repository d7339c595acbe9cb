"""`pad_to_buckets`: pad batches of tokens further, from their longest row to one of a few lengths."""

import copy
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

from torch import Tensor, nn

from ddpx.errors import DDPXError
from ddpx.nested import map_instances
from ddpx.padding import pad

# Three lengths reach 512, which leaves a fourth graph for a short last batch.
_SHORTEST = 128
_IGNORED_LABEL = -100


def _configs(module: nn.Module) -> list[Any]:
    found = (vars(layer).get("config") for layer in module.modules())
    return [config for config in found if hasattr(config, "to_diff_dict")]


class LengthBuckets:
    """Padding goes on the right, where a mask hides it and no token's position moves."""

    def __init__(self, lengths: bool | Sequence[int], module: nn.Module) -> None:
        self._lengths = () if isinstance(lengths, bool) else sorted(lengths)
        configs = _configs(module)
        limits = [getattr(config, "max_position_embeddings", None) for config in configs]
        self._limits = sorted({limit for limit in limits if isinstance(limit, int)})
        pads = (getattr(config, "pad_token_id", None) for config in configs)
        self._pad_token = next((each for each in pads if isinstance(each, int) and each >= 0), None)
        self._has_a_decoder = any(getattr(config, "is_encoder_decoder", False) for config in configs)
        # The lengths to which the latest batch was padded.
        self.lengths: set[int] = set()

    def pad(self, batch: Any) -> Any:
        self.lengths = set()
        padded = map_instances(batch, MutableMapping, self._pad_mapping)
        if not self.lengths:
            raise DDPXError(
                "pad_to_buckets needs batches that hold a mapping with input_ids and attention_mask, since "
                "only a mask can hide more padding. For other batches, use ddpx.PaddingCollate."
            )
        return padded

    def _pad_mapping(self, value: MutableMapping[str, Any]) -> Any:
        if all(isinstance(value.get(key), Tensor) for key in ("input_ids", "attention_mask")):
            fields = self._padded_fields(value)
        else:
            fields = {
                key: map_instances(item, MutableMapping, self._pad_mapping) for key, item in value.items()
            }
        (result := copy.copy(value)).update(fields)
        return result

    def _bucket(self, length: int) -> int:
        if self._lengths and length > self._lengths[-1]:
            raise DDPXError(f"A batch has length {length}, above the last of pad_to_buckets={self._lengths}.")
        doubled = max(_SHORTEST, 1 << (length - 1).bit_length())
        bucket = next((each for each in self._lengths if each >= length), doubled)
        return min([bucket, *(limit for limit in self._limits if limit >= length)])

    def _padded_fields(self, batch: Mapping[str, Any]) -> dict[str, Tensor]:
        mask = batch["attention_mask"]
        if mask.shape != batch["input_ids"].shape:
            raise DDPXError(
                f"pad_to_buckets needs an attention_mask of the shape of input_ids, not {mask.shape}."
            )
        dim = mask.dim() - 1
        fields = {key: value for key, value in batch.items() if self._is_of_tokens(key, value, mask)}
        # One length for a source and its target, or each pair of lengths would be a graph.
        self.lengths.add(length := self._bucket(max(value.shape[dim] for value in fields.values())))
        return {key: pad(value, dim, length, self._filler(key, value, mask)) for key, value in fields.items()}

    def _is_of_tokens(self, key: Any, value: Any, mask: Tensor) -> bool:
        if not isinstance(value, Tensor) or value.dim() < mask.dim():
            return False
        is_label = "label" in str(key)
        if is_label and value.is_floating_point():  # A row of classes, which may be as long by chance.
            return False
        is_target = self._has_a_decoder and (key == "labels" or str(key).startswith("decoder_"))
        return is_target or value.shape[: mask.dim()] == mask.shape

    def _filler(self, key: Any, value: Tensor, mask: Tensor) -> Any:
        if "label" in str(key):
            return _IGNORED_LABEL
        if str(key).endswith("input_ids") and self._pad_token is not None:
            return self._pad_token  # Classifiers on decoders find the last token by it.
        if value.shape == mask.shape and "attention_mask" not in str(key) and (mask == 0).any():
            return value[mask == 0][-1].item()
        return int(key == "special_tokens_mask")
