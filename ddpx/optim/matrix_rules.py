"""The updates of `torch.optim` that look at a parameter as a whole, and that ZeRO therefore cannot split."""

import math
from types import SimpleNamespace as Numbers

import torch
from torch import Tensor, optim
from torch.optim._muon import _adjust_lr

from ddpx.optim.rules import Rule, Settings, State


def _root_mean_square(tensor: Tensor) -> Tensor:
    return tensor.square().mean().sqrt()


class Adafactor(Rule):
    is_elementwise = False

    def numbers(self, group: Settings) -> dict[str, float]:
        floor, least_scale = group["eps"]
        own = {
            "floor": floor or 0.0,
            "least_scale": least_scale,
            "fade": group["beta2_decay"],
            "d": group["d"],
        }
        return super().numbers(group) | own

    def buffers(self, group: Settings, shape: tuple[int, ...]) -> dict[str, tuple[tuple[int, ...], float]]:
        if len(shape) < 2:
            return {"variance": (shape, 0.0)}
        return {"row_var": ((*shape[:-1], 1), 0.0), "col_var": ((*shape[:-2], 1, shape[-1]), 0.0)}

    def advance(self, h: Numbers, counters: State) -> None:
        super().advance(h, counters)
        h.intake, h.step_size = h.step**h.fade, torch.minimum(h.lr, h.step.rsqrt())

    def update(self, h: Numbers, group: Settings, p: Tensor, g: Tensor, state: State) -> Tensor:
        g = -g if group["maximize"] else g
        floor = h.floor if group["eps"][0] is not None else h.floor + torch.finfo(h.stored_dtype).eps
        squares = g * g
        news = {"variance": squares}
        if g.dim() > 1:
            news = {"row_var": squares.mean(-1, keepdim=True), "col_var": squares.mean(-2, keepdim=True)}
        for name, new in news.items():
            state[name] = state[name] + h.intake * (new - state[name])
        if g.dim() > 1:
            rows = state["row_var"]
            variance = rows * state["col_var"] / torch.maximum(rows.mean(-2, keepdim=True), floor)
        else:
            variance = state["variance"]
        direction = g * torch.maximum(variance, floor * floor).rsqrt()
        size = torch.maximum(h.least_scale, _root_mean_square(p)) * h.step_size
        return p * h.keep - size / (_root_mean_square(direction) / h.d).clamp(min=1) * direction


class Muon(Rule):
    is_elementwise = False

    def numbers(self, group: Settings) -> dict[str, float]:
        polynomial = dict(zip("abc", group["ns_coefficients"], strict=True))
        own = {"momentum": group["momentum"], "intake": 1 - group["momentum"], "eps": group["eps"]}
        return super().numbers(group) | own | polynomial

    def counters(self, group: Settings) -> dict[str, float]:
        return {}

    def zeros(self, group: Settings) -> list[str]:
        return ["momentum_buffer"]

    def advance(self, h: Numbers, counters: State) -> None:
        pass

    def decays_weights_directly(self, group: Settings) -> bool:
        return True

    def descent(self, h: Numbers, group: Settings, g: Tensor, state: State) -> Tensor:
        velocity = state["momentum_buffer"] = state["momentum_buffer"] + h.intake * (
            g - state["momentum_buffer"]
        )
        direction = g + h.momentum * (velocity - g) if group["nesterov"] else velocity
        is_tall = g.shape[0] > g.shape[1]

        def rounded(tensor: Tensor) -> Tensor:
            """torch keeps each stage of the iteration in bfloat16."""
            return tensor.bfloat16().to(g.dtype)

        x = rounded(direction.T if is_tall else direction)
        x = rounded(x / rounded(torch.maximum(_root_mean_square(x) * math.sqrt(x.numel()), h.eps)))
        for _ in range(group["ns_steps"]):
            gram = rounded(x @ x.T)
            x = rounded(h.a * x + rounded(h.b * gram + h.c * (gram @ gram)) @ x)
        return h.lr * _adjust_lr(1.0, group["adjust_lr_fn"], g.shape) * (x.T if is_tall else x)


MATRIX_RULES: dict[type[optim.Optimizer], Rule] = {optim.Adafactor: Adafactor(), optim.Muon: Muon()}
