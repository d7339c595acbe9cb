"""The updates of `torch.optim`, as functions of tensors alone.

torch's own versions branch on hyperparameters, count steps on the host and make their state during
the first step, and each of these changes the graph. Here every number is an input of the graph.
Rules use torch's names for their state, so checkpoints pass between the two.
"""

import math
from types import SimpleNamespace as Scalars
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
    """`h` holds the values of `hyperparameters` as scalar tensors, and whatever `advance` adds to them."""

    # Whether each element's update depends on that element alone, so that ZeRO may split a tensor.
    is_elementwise = True

    def hyperparameters(self, group: Settings) -> dict[str, float]:
        lr, weight_decay = float(group["lr"]), float(group.get("weight_decay", 0))
        return {"lr": lr, "weight_decay": weight_decay, "decay_factor": 1 - lr * weight_decay}

    def counters(self, group: Settings) -> dict[str, float]:
        """The first values of the scalar state, which parameters that always step together share."""
        return {"step": 0.0}

    def buffers(self, group: Settings, shape: tuple[int, ...]) -> dict[str, tuple[tuple[int, ...], float]]:
        """The shapes and first values of one parameter's other state."""
        return dict.fromkeys(self.zeros(group), (shape, 0.0))

    def zeros(self, group: Settings) -> list[str]:
        """The names of the buffers that have the parameter's shape and start at zero."""
        return []

    def advance(self, h: Scalars, counters: State) -> None:
        """Step the counters, and work out what all their parameters' updates have in common."""
        h.step = counters["step"] = counters["step"] + 1

    def decays_weights_directly(self, group: Settings) -> bool:
        return group.get("decoupled_weight_decay", False)

    def update(self, h: Scalars, group: Settings, param: Tensor, grad: Tensor, state: State) -> Tensor:
        """Return the new parameter, and put new tensors in `state`."""
        grad = -grad if group.get("maximize") else grad
        if self.decays_weights_directly(group):
            param = param * h.decay_factor
        elif "weight_decay" in group:  # Without `where`, 0 * inf would be NaN.
            grad = torch.where(h.weight_decay == 0, grad, grad + h.weight_decay * param)
        return param - self.param_delta(h, group, grad, state)

    def param_delta(self, h: Scalars, group: Settings, grad: Tensor, state: State) -> Tensor:
        """What to subtract from the parameter."""
        raise NotImplementedError


class Sgd(Rule):
    def hyperparameters(self, group: Settings) -> dict[str, float]:
        own = {"momentum": float(group["momentum"]), "one_minus_dampening": 1 - group["dampening"]}
        return super().hyperparameters(group) | own

    def counters(self, group: Settings) -> dict[str, float]:
        # It marks the step that starts the momentum. torch has no such counter, so checkpoints leave it out.
        return {"momentum_steps": 0.0}

    def zeros(self, group: Settings) -> list[str]:
        return ["momentum_buffer"] if group["momentum"] else []

    def advance(self, h: Scalars, counters: State) -> None:
        h.has_momentum, steps = h.momentum != 0, counters["momentum_steps"]
        h.one_minus_dampening = torch.where(
            steps == 0, torch.ones_like(h.one_minus_dampening), h.one_minus_dampening
        )
        counters["momentum_steps"] = steps + h.has_momentum.to(steps.dtype)

    def param_delta(self, h: Scalars, group: Settings, grad: Tensor, state: State) -> Tensor:
        if (buf := state.get("momentum_buffer")) is None:
            return h.lr * grad
        buf = state["momentum_buffer"] = torch.where(
            h.has_momentum, h.momentum * buf + h.one_minus_dampening * grad, buf
        )
        return h.lr * (
            grad + h.momentum * buf if group["nesterov"] else torch.where(h.has_momentum, buf, grad)
        )


class Adam(Rule):
    def hyperparameters(self, group: Settings) -> dict[str, float]:
        beta1, beta2 = map(float, group["betas"])
        logs = {"log_beta1": _log(beta1), "log_beta2": _log(beta2)}
        rest = {"one_minus_beta1": 1 - beta1, "beta2": beta2, "one_minus_beta2": 1 - beta2}
        return super().hyperparameters(group) | logs | rest | {"eps": group["eps"]}

    def zeros(self, group: Settings) -> list[str]:
        return ["exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if group.get("amsgrad") else [])]

    def advance(self, h: Scalars, counters: State) -> None:
        super().advance(h, counters)
        h.step_size = h.lr / _one_minus_power(h.log_beta1, h.step)
        h.bias_correction2 = _one_minus_power(h.log_beta2, h.step)
        h.bias_correction2_rsqrt = h.bias_correction2.rsqrt()

    def exp_avg(self, h: Scalars, grad: Tensor, state: State) -> Tensor:
        state["exp_avg"] = state["exp_avg"] + h.one_minus_beta1 * (grad - state["exp_avg"])
        return state["exp_avg"]

    def exp_avg_sq(self, h: Scalars, grad: Tensor, state: State) -> Tensor:
        state["exp_avg_sq"] = h.beta2 * state["exp_avg_sq"] + h.one_minus_beta2 * grad * grad
        return state["exp_avg_sq"]

    def param_delta(self, h: Scalars, group: Settings, grad: Tensor, state: State) -> Tensor:
        square = self.exp_avg_sq(h, grad, state)
        if group["amsgrad"]:
            square = state["max_exp_avg_sq"] = torch.maximum(state["max_exp_avg_sq"], square)
        return h.step_size * self.exp_avg(h, grad, state) / (square.sqrt() * h.bias_correction2_rsqrt + h.eps)


class Adamax(Adam):
    def zeros(self, group: Settings) -> list[str]:
        return ["exp_avg", "exp_inf"]

    def param_delta(self, h: Scalars, group: Settings, grad: Tensor, state: State) -> Tensor:
        state["exp_inf"] = torch.maximum(h.beta2 * state["exp_inf"], grad.abs() + h.eps)
        return h.step_size * self.exp_avg(h, grad, state) / state["exp_inf"]


class NAdam(Adam):
    def hyperparameters(self, group: Settings) -> dict[str, float]:
        own = {"beta1": float(group["betas"][0]), "log_mu_decay": math.log(0.96) * group["momentum_decay"]}
        return super().hyperparameters(group) | own

    def counters(self, group: Settings) -> dict[str, float]:
        return {"step": 0.0, "mu_product": 1.0}

    def advance(self, h: Scalars, counters: State) -> None:
        super().advance(h, counters)
        mu, mu_next = (h.beta1 * (1 - 0.5 * (h.log_mu_decay * step).exp()) for step in (h.step, h.step + 1))
        product = counters["mu_product"] = counters["mu_product"] * mu
        h.gradient_size = h.lr * (1 - mu) / (1 - product)
        h.average_size = h.lr * mu_next / (1 - product * mu_next)

    def param_delta(self, h: Scalars, group: Settings, grad: Tensor, state: State) -> Tensor:
        denom = self.exp_avg_sq(h, grad, state).sqrt() * h.bias_correction2_rsqrt + h.eps
        return (h.gradient_size * grad + h.average_size * self.exp_avg(h, grad, state)) / denom


class RAdam(Adam):
    def hyperparameters(self, group: Settings) -> dict[str, float]:
        beta2 = float(group["betas"][1])
        rho_inf = 2 / (1 - beta2) - 1
        rate = -max(_log(beta2), -700.0)
        own = {"rho_inf": rho_inf, "rate": rate, "rho_offset": rho_inf - 2 / rate}
        return super().hyperparameters(group) | own

    def advance(self, h: Scalars, counters: State) -> None:
        super().advance(h, counters)
        # rho = rho_inf - 2 t / (e^x - 1) with x = rate * t, which cancels early on: there, use its series.
        x = h.rate * h.step
        series = h.rho_offset + h.step * (1 - x / 6 + x**3 / 360 - x**5 / 15120)
        rho = torch.where(x < 0.5, series, h.rho_inf - 2 * h.step / torch.expm1(x))
        ratio = (rho - 4) * (rho - 2) * h.rho_inf / ((h.rho_inf - 4) * (h.rho_inf - 2) * rho)
        h.is_rectified, h.rect = rho > 5, (ratio * h.bias_correction2).sqrt()

    def param_delta(self, h: Scalars, group: Settings, grad: Tensor, state: State) -> Tensor:
        plain = h.step_size * self.exp_avg(h, grad, state)
        rectified = plain * h.rect / (self.exp_avg_sq(h, grad, state).sqrt() + h.eps)
        return torch.where(h.is_rectified, rectified, plain)


class Adagrad(Rule):
    def hyperparameters(self, group: Settings) -> dict[str, float]:
        return super().hyperparameters(group) | {"lr_decay": group["lr_decay"], "eps": group["eps"]}

    def buffers(self, group: Settings, shape: tuple[int, ...]) -> dict[str, tuple[tuple[int, ...], float]]:
        return {"sum": (shape, group["initial_accumulator_value"])}

    def advance(self, h: Scalars, counters: State) -> None:
        h.step_size = h.lr / (1 + counters["step"] * h.lr_decay)
        super().advance(h, counters)

    def param_delta(self, h: Scalars, group: Settings, grad: Tensor, state: State) -> Tensor:
        state["sum"] = state["sum"] + grad * grad
        return h.step_size * grad / (state["sum"].sqrt() + h.eps)


class Adadelta(Rule):
    def hyperparameters(self, group: Settings) -> dict[str, float]:
        own = {"rho": group["rho"], "one_minus_rho": 1 - group["rho"], "eps": group["eps"]}
        return super().hyperparameters(group) | own

    def zeros(self, group: Settings) -> list[str]:
        return ["square_avg", "acc_delta"]

    def param_delta(self, h: Scalars, group: Settings, grad: Tensor, state: State) -> Tensor:
        state["square_avg"] = h.rho * state["square_avg"] + h.one_minus_rho * grad * grad
        delta = (state["acc_delta"] + h.eps).sqrt() / (state["square_avg"] + h.eps).sqrt() * grad
        state["acc_delta"] = h.rho * state["acc_delta"] + h.one_minus_rho * delta * delta
        return h.lr * delta


class RmsProp(Rule):
    def hyperparameters(self, group: Settings) -> dict[str, float]:
        own = {name: float(group[name]) for name in ("alpha", "eps", "momentum")}
        return super().hyperparameters(group) | own | {"one_minus_alpha": 1 - group["alpha"]}

    def zeros(self, group: Settings) -> list[str]:
        optional = {"momentum_buffer": group["momentum"], "grad_avg": group["centered"]}
        return ["square_avg", *(name for name, is_used in optional.items() if is_used)]

    def param_delta(self, h: Scalars, group: Settings, grad: Tensor, state: State) -> Tensor:
        square = state["square_avg"] = h.alpha * state["square_avg"] + h.one_minus_alpha * grad * grad
        if group["centered"]:
            mean = state["grad_avg"] = state["grad_avg"] + h.one_minus_alpha * (grad - state["grad_avg"])
            square = square - mean * mean
        direction = grad / (square.sqrt() + h.eps)
        if (buf := state.get("momentum_buffer")) is not None:
            direction = h.momentum * buf + direction
            state["momentum_buffer"] = torch.where(h.momentum > 0, direction, buf)
        return h.lr * direction


class Rprop(Rule):
    def hyperparameters(self, group: Settings) -> dict[str, float]:
        names = ("etaminus", "etaplus", "step_size_min", "step_size_max")
        return dict(zip(names, (*group["etas"], *group["step_sizes"]), strict=True))

    def buffers(self, group: Settings, shape: tuple[int, ...]) -> dict[str, tuple[tuple[int, ...], float]]:
        return {"prev": (shape, 0.0), "step_size": (shape, float(group["lr"]))}

    def param_delta(self, h: Scalars, group: Settings, grad: Tensor, state: State) -> Tensor:
        sign, size = grad * state["prev"], state["step_size"]
        size = torch.where(sign > 0, size * h.etaplus, torch.where(sign < 0, size * h.etaminus, size))
        state["step_size"] = torch.minimum(torch.maximum(size, h.step_size_min), h.step_size_max)
        state["prev"] = torch.where(sign < 0, torch.zeros_like(grad), grad)
        return state["prev"].sign() * state["step_size"]


class Asgd(Rule):
    def hyperparameters(self, group: Settings) -> dict[str, float]:
        return super().hyperparameters(group) | {
            name: float(group[name]) for name in ("lambd", "alpha", "t0")
        }

    def counters(self, group: Settings) -> dict[str, float]:
        return {"step": 0.0, "eta": float(group["lr"]), "mu": 1.0}

    def zeros(self, group: Settings) -> list[str]:
        return ["ax"]

    def advance(self, h: Scalars, counters: State) -> None:
        super().advance(h, counters)
        h.eta, h.mu = counters["eta"], counters["mu"]
        counters["eta"] = h.lr / (1 + h.lambd * h.lr * h.step) ** h.alpha
        counters["mu"] = 1 / (h.step - h.t0).clamp(min=1)

    def update(self, h: Scalars, group: Settings, param: Tensor, grad: Tensor, state: State) -> Tensor:
        param = super().update(h, group, param, grad, state) - h.lambd * h.eta * param
        state["ax"] = state["ax"] + h.mu * (param - state["ax"])
        return param

    def param_delta(self, h: Scalars, group: Settings, grad: Tensor, state: State) -> Tensor:
        return h.eta * grad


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
