"""The updates of `torch.optim`, as functions of tensors alone.

torch's own versions branch on hyperparameters, count steps on the host and make their state during
the first step, and each of these changes the graph. Here every number is an input of the graph.
Rules use torch's names for their state, so checkpoints pass between the two.
"""

import math
from types import SimpleNamespace as Numbers
from typing import Any

import torch
from torch import Tensor, optim

Settings = dict[str, Any]
State = dict[str, Tensor]


def _log(value: float) -> float:
    return math.log(value) if value > 0 else -math.inf


def _one_minus_power(log_base: Tensor, exponent: Tensor) -> Tensor:
    """In float32, `1 - 0.999**1` is off by 1e-5."""
    return -torch.expm1(log_base * exponent)


class Rule:
    """`h` holds the values of `numbers` as scalar tensors, and whatever `advance` adds to them."""

    # Whether each element's update depends on that element alone, so that ZeRO may split a tensor.
    is_elementwise = True

    def numbers(self, group: Settings) -> dict[str, float]:
        decay = float(group.get("weight_decay", 0))
        return {"lr": float(group["lr"]), "decay": decay, "keep": 1 - float(group["lr"]) * decay}

    def counters(self, group: Settings) -> dict[str, float]:
        """The first values of the scalar state, which parameters that always step together share."""
        return {"step": 0.0}

    def buffers(self, group: Settings, shape: tuple[int, ...]) -> dict[str, tuple[tuple[int, ...], float]]:
        """The shapes and first values of one parameter's other state."""
        return dict.fromkeys(self.zeros(group), (shape, 0.0))

    def zeros(self, group: Settings) -> list[str]:
        return []

    def advance(self, h: Numbers, counters: State) -> None:
        """Step the counters, and work out what all their parameters' updates have in common."""
        h.step = counters["step"] = counters["step"] + 1

    def decays_weights_directly(self, group: Settings) -> bool:
        return group.get("decoupled_weight_decay", False)

    def update(self, h: Numbers, group: Settings, p: Tensor, g: Tensor, state: State) -> Tensor:
        """Return the new parameter, and put new tensors in `state`."""
        g = -g if group.get("maximize") else g
        if self.decays_weights_directly(group):
            p = p * h.keep
        elif "weight_decay" in group:
            g = torch.where(h.decay == 0, g, g + h.decay * p)  # 0 * inf would be NaN.
        return p - self.descent(h, group, g, state)

    def descent(self, h: Numbers, group: Settings, g: Tensor, state: State) -> Tensor:
        raise NotImplementedError


class Sgd(Rule):
    def numbers(self, group: Settings) -> dict[str, float]:
        return super().numbers(group) | {
            "momentum": float(group["momentum"]),
            "intake": 1 - group["dampening"],
        }

    def counters(self, group: Settings) -> dict[str, float]:
        # Not torch's: it marks the step that starts the momentum, and is left out of checkpoints.
        return {"momentum_steps": 0.0}

    def zeros(self, group: Settings) -> list[str]:
        return ["momentum_buffer"] if group["momentum"] else []

    def advance(self, h: Numbers, counters: State) -> None:
        h.is_on, steps = h.momentum != 0, counters["momentum_steps"]
        h.intake = torch.where(steps == 0, torch.ones_like(h.intake), h.intake)
        counters["momentum_steps"] = steps + h.is_on.to(steps.dtype)

    def descent(self, h: Numbers, group: Settings, g: Tensor, state: State) -> Tensor:
        if (velocity := state.get("momentum_buffer")) is None:
            return h.lr * g
        velocity = state["momentum_buffer"] = torch.where(
            h.is_on, h.momentum * velocity + h.intake * g, velocity
        )
        return h.lr * (g + h.momentum * velocity if group["nesterov"] else torch.where(h.is_on, velocity, g))


class Adam(Rule):
    def numbers(self, group: Settings) -> dict[str, float]:
        beta1, beta2 = map(float, group["betas"])
        logs = {"log_beta1": _log(beta1), "log_beta2": _log(beta2)}
        rest = {"intake1": 1 - beta1, "beta2": beta2, "intake2": 1 - beta2, "eps": group["eps"]}
        return super().numbers(group) | logs | rest

    def zeros(self, group: Settings) -> list[str]:
        return ["exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if group.get("amsgrad") else [])]

    def advance(self, h: Numbers, counters: State) -> None:
        super().advance(h, counters)
        h.step_size = h.lr / _one_minus_power(h.log_beta1, h.step)
        h.correction2 = _one_minus_power(h.log_beta2, h.step)
        h.root_scale = h.correction2.rsqrt()

    def average(self, h: Numbers, g: Tensor, state: State) -> Tensor:
        state["exp_avg"] = state["exp_avg"] + h.intake1 * (g - state["exp_avg"])
        return state["exp_avg"]

    def square_average(self, h: Numbers, g: Tensor, state: State) -> Tensor:
        state["exp_avg_sq"] = h.beta2 * state["exp_avg_sq"] + h.intake2 * g * g
        return state["exp_avg_sq"]

    def descent(self, h: Numbers, group: Settings, g: Tensor, state: State) -> Tensor:
        square = self.square_average(h, g, state)
        if group["amsgrad"]:
            square = state["max_exp_avg_sq"] = torch.maximum(state["max_exp_avg_sq"], square)
        return h.step_size * self.average(h, g, state) / (square.sqrt() * h.root_scale + h.eps)


class Adamax(Adam):
    def zeros(self, group: Settings) -> list[str]:
        return ["exp_avg", "exp_inf"]

    def descent(self, h: Numbers, group: Settings, g: Tensor, state: State) -> Tensor:
        state["exp_inf"] = torch.maximum(h.beta2 * state["exp_inf"], g.abs() + h.eps)
        return h.step_size * self.average(h, g, state) / state["exp_inf"]


class NAdam(Adam):
    def numbers(self, group: Settings) -> dict[str, float]:
        fade = math.log(0.96) * group["momentum_decay"]
        return super().numbers(group) | {"beta1": float(group["betas"][0]), "fade": fade}

    def counters(self, group: Settings) -> dict[str, float]:
        return {"step": 0.0, "mu_product": 1.0}

    def advance(self, h: Numbers, counters: State) -> None:
        super().advance(h, counters)
        mu, next_mu = (h.beta1 * (1 - 0.5 * (h.fade * step).exp()) for step in (h.step, h.step + 1))
        product = counters["mu_product"] = counters["mu_product"] * mu
        h.gradient_size, h.average_size = (
            h.lr * (1 - mu) / (1 - product),
            h.lr * next_mu / (1 - product * next_mu),
        )

    def descent(self, h: Numbers, group: Settings, g: Tensor, state: State) -> Tensor:
        spread = self.square_average(h, g, state).sqrt() * h.root_scale + h.eps
        return (h.gradient_size * g + h.average_size * self.average(h, g, state)) / spread


class RAdam(Adam):
    def numbers(self, group: Settings) -> dict[str, float]:
        beta2 = float(group["betas"][1])
        limit = 2 / (1 - beta2) - 1
        rate = -max(_log(beta2), -700.0)
        return super().numbers(group) | {"rho_limit": limit, "rate": rate, "rho_offset": limit - 2 / rate}

    def advance(self, h: Numbers, counters: State) -> None:
        super().advance(h, counters)
        # rho = limit - 2 t / (e^x - 1) with x = rate * t, which cancels early on: there, use its series.
        x = h.rate * h.step
        series = h.rho_offset + h.step * (1 - x / 6 + x**3 / 360 - x**5 / 15120)
        rho = torch.where(x < 0.5, series, h.rho_limit - 2 * h.step / torch.expm1(x))
        ratio = (rho - 4) * (rho - 2) * h.rho_limit / ((h.rho_limit - 4) * (h.rho_limit - 2) * rho)
        h.is_rectified, h.rectifier = rho > 5, (ratio * h.correction2).sqrt()

    def descent(self, h: Numbers, group: Settings, g: Tensor, state: State) -> Tensor:
        plain = h.step_size * self.average(h, g, state)
        rectified = plain * h.rectifier / (self.square_average(h, g, state).sqrt() + h.eps)
        return torch.where(h.is_rectified, rectified, plain)


class Adagrad(Rule):
    def numbers(self, group: Settings) -> dict[str, float]:
        return super().numbers(group) | {"lr_decay": group["lr_decay"], "eps": group["eps"]}

    def buffers(self, group: Settings, shape: tuple[int, ...]) -> dict[str, tuple[tuple[int, ...], float]]:
        return {"sum": (shape, group["initial_accumulator_value"])}

    def advance(self, h: Numbers, counters: State) -> None:
        h.step_size = h.lr / (1 + counters["step"] * h.lr_decay)
        super().advance(h, counters)

    def descent(self, h: Numbers, group: Settings, g: Tensor, state: State) -> Tensor:
        state["sum"] = state["sum"] + g * g
        return h.step_size * g / (state["sum"].sqrt() + h.eps)


class Adadelta(Rule):
    def numbers(self, group: Settings) -> dict[str, float]:
        return super().numbers(group) | {"rho": group["rho"], "intake": 1 - group["rho"], "eps": group["eps"]}

    def zeros(self, group: Settings) -> list[str]:
        return ["square_avg", "acc_delta"]

    def descent(self, h: Numbers, group: Settings, g: Tensor, state: State) -> Tensor:
        state["square_avg"] = h.rho * state["square_avg"] + h.intake * g * g
        delta = (state["acc_delta"] + h.eps).sqrt() / (state["square_avg"] + h.eps).sqrt() * g
        state["acc_delta"] = h.rho * state["acc_delta"] + h.intake * delta * delta
        return h.lr * delta


class RmsProp(Rule):
    def numbers(self, group: Settings) -> dict[str, float]:
        own = {name: float(group[name]) for name in ("alpha", "eps", "momentum")}
        return super().numbers(group) | own | {"intake": 1 - group["alpha"]}

    def zeros(self, group: Settings) -> list[str]:
        optional = {"momentum_buffer": group["momentum"], "grad_avg": group["centered"]}
        return ["square_avg", *(name for name, is_used in optional.items() if is_used)]

    def descent(self, h: Numbers, group: Settings, g: Tensor, state: State) -> Tensor:
        square = state["square_avg"] = h.alpha * state["square_avg"] + h.intake * g * g
        if group["centered"]:
            mean = state["grad_avg"] = state["grad_avg"] + h.intake * (g - state["grad_avg"])
            square = square - mean * mean
        direction = g / (square.sqrt() + h.eps)
        if (velocity := state.get("momentum_buffer")) is not None:
            direction = h.momentum * velocity + direction
            state["momentum_buffer"] = torch.where(h.momentum > 0, direction, velocity)
        return h.lr * direction


class Rprop(Rule):
    def numbers(self, group: Settings) -> dict[str, float]:
        names = ("shrink", "grow", "least", "most")
        return dict(zip(names, (*group["etas"], *group["step_sizes"]), strict=True))

    def buffers(self, group: Settings, shape: tuple[int, ...]) -> dict[str, tuple[tuple[int, ...], float]]:
        return {"prev": (shape, 0.0), "step_size": (shape, float(group["lr"]))}

    def descent(self, h: Numbers, group: Settings, g: Tensor, state: State) -> Tensor:
        agreement, size = g * state["prev"], state["step_size"]
        size = torch.where(agreement > 0, size * h.grow, torch.where(agreement < 0, size * h.shrink, size))
        state["step_size"] = torch.minimum(torch.maximum(size, h.least), h.most)
        state["prev"] = torch.where(agreement < 0, torch.zeros_like(g), g)
        return state["prev"].sign() * state["step_size"]


class Asgd(Rule):
    def numbers(self, group: Settings) -> dict[str, float]:
        return super().numbers(group) | {name: float(group[name]) for name in ("lambd", "alpha", "t0")}

    def counters(self, group: Settings) -> dict[str, float]:
        return {"step": 0.0, "eta": float(group["lr"]), "mu": 1.0}

    def zeros(self, group: Settings) -> list[str]:
        return ["ax"]

    def advance(self, h: Numbers, counters: State) -> None:
        super().advance(h, counters)
        h.eta, h.mu = counters["eta"], counters["mu"]
        counters["eta"] = h.lr / (1 + h.lambd * h.lr * h.step) ** h.alpha
        counters["mu"] = 1 / (h.step - h.t0).clamp(min=1)

    def update(self, h: Numbers, group: Settings, p: Tensor, g: Tensor, state: State) -> Tensor:
        p = super().update(h, group, p, g, state) - h.lambd * h.eta * p
        state["ax"] = state["ax"] + h.mu * (p - state["ax"])
        return p

    def descent(self, h: Numbers, group: Settings, g: Tensor, state: State) -> Tensor:
        return h.eta * g


ELEMENTWISE_RULES: dict[type[optim.Optimizer], Rule] = {
    optim.SGD: Sgd(),
    optim.Adam: Adam(),  # AdamW too, which shares its `step`.
    optim.Adamax: Adamax(),
    optim.NAdam: NAdam(),
    optim.RAdam: RAdam(),
    optim.Adagrad: Adagrad(),
    optim.Adadelta: Adadelta(),
    optim.RMSprop: RmsProp(),
    optim.Rprop: Rprop(),
    optim.ASGD: Asgd(),
}
