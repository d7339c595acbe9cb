"""The updates of `torch.optim` that look at a parameter as a whole, and that ZeRO therefore cannot split."""

import math
from types import SimpleNamespace as Scalars

import torch
from torch import Tensor, optim
from torch.optim._muon import _adjust_lr

from ddpx.optim.rules import Rule, Settings, State


def _root_mean_square(tensor: Tensor) -> Tensor:
    return tensor.square().mean().sqrt()


class Adafactor(Rule):
    is_elementwise = False

    def hyperparameters(self, group: Settings) -> dict[str, float]:
        eps1, eps2 = group["eps"]
        own = {"eps1": eps1 or 0.0, "eps2": eps2, "beta2_decay": group["beta2_decay"], "d": group["d"]}
        return super().hyperparameters(group) | own

    def buffers(self, group: Settings, shape: tuple[int, ...]) -> dict[str, tuple[tuple[int, ...], float]]:
        if len(shape) < 2:
            return {"variance": (shape, 0.0)}
        return {"row_var": ((*shape[:-1], 1), 0.0), "col_var": ((*shape[:-2], 1, shape[-1]), 0.0)}

    def advance(self, h: Scalars, counters: State) -> None:
        super().advance(h, counters)
        h.one_minus_beta2_t, h.step_size = h.step**h.beta2_decay, torch.minimum(h.lr, h.step.rsqrt())

    def update(self, h: Scalars, group: Settings, param: Tensor, grad: Tensor, state: State) -> Tensor:
        grad = -grad if group["maximize"] else grad
        eps1 = h.eps1 if group["eps"][0] is not None else h.eps1 + torch.finfo(h.stored_dtype).eps
        squares = grad * grad
        moments = {"variance": squares}
        if grad.dim() > 1:
            moments = {"row_var": squares.mean(-1, keepdim=True), "col_var": squares.mean(-2, keepdim=True)}
        for name, new in moments.items():
            state[name] = state[name] + h.one_minus_beta2_t * (new - state[name])
        if grad.dim() > 1:
            rows = state["row_var"]
            variance = rows * state["col_var"] / torch.maximum(rows.mean(-2, keepdim=True), eps1)
        else:
            variance = state["variance"]
        direction = grad * torch.maximum(variance, eps1 * eps1).rsqrt()
        size = torch.maximum(h.eps2, _root_mean_square(param)) * h.step_size
        return param * h.decay_factor - size / (_root_mean_square(direction) / h.d).clamp(min=1) * direction


class Muon(Rule):
    is_elementwise = False

    def hyperparameters(self, group: Settings) -> dict[str, float]:
        polynomial = dict(zip("abc", group["ns_coefficients"], strict=True))
        momentum = group["momentum"]
        own = {"momentum": momentum, "one_minus_momentum": 1 - momentum, "eps": group["eps"]}
        return super().hyperparameters(group) | own | polynomial

    def counters(self, group: Settings) -> dict[str, float]:
        return {}

    def zeros(self, group: Settings) -> list[str]:
        return ["momentum_buffer"]

    def advance(self, h: Scalars, counters: State) -> None:
        pass

    def decays_weights_directly(self, group: Settings) -> bool:
        return True

    def param_delta(self, h: Scalars, group: Settings, grad: Tensor, state: State) -> Tensor:
        buf = state["momentum_buffer"]
        buf = state["momentum_buffer"] = buf + h.one_minus_momentum * (grad - buf)
        direction = grad + h.momentum * (buf - grad) if group["nesterov"] else buf
        is_tall = grad.shape[0] > grad.shape[1]

        def rounded(tensor: Tensor) -> Tensor:
            """torch keeps each stage of the iteration in bfloat16."""
            return tensor.bfloat16().to(grad.dtype)

        x = rounded(direction.T if is_tall else direction)
        x = rounded(x / rounded(torch.maximum(_root_mean_square(x) * math.sqrt(x.numel()), h.eps)))
        for _ in range(group["ns_steps"]):
            gram = rounded(x @ x.T)
            x = rounded(h.a * x + rounded(h.b * gram + h.c * (gram @ gram)) @ x)
        return h.lr * _adjust_lr(1.0, group["adjust_lr_fn"], grad.shape) * (x.T if is_tall else x)


MATRIX_RULES: dict[type[optim.Optimizer], Rule] = {optim.Adafactor: Adafactor(), optim.Muon: Muon()}
