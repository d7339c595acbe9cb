"""What a checkpoint holds beyond Lightning's own state, so that a run goes on exactly where it stopped."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch.callbacks import ModelCheckpoint

from ddpx.collectives.group import Group
from ddpx.errors import DDPXError
from ddpx.lightning import accumulated
from ddpx.lightning.early_stopping import EarlyStops
from ddpx.lightning.internals import Loops
from ddpx.lightning.loaders import Loaders, for_another_rank
from ddpx.lightning.log_rows import Rows
from ddpx.lightning.position import Position, Reentry, Stage, Tracker, names_of
from ddpx.log import log

RESUME_VERSION = 2
# What a validation changes, of a rank's state.
_FROM_VALIDATION = ("callback_metrics", "early_stopping", "given_patience", "stop_checks", "validation")


@dataclasses.dataclass
class _Saved:
    position: Position
    # This rank's state. It lacks whatever the checkpoint cannot give this rank.
    own: dict[str, Any]
    gradients: accumulated.Gradients
    rows: dict[str, Any]


class Resume:
    """Follows one `fit`. `section` is ddpx's part of a checkpoint, and `own` one rank's part of that."""

    def __init__(self, loops: Loops, group: Group) -> None:
        self._loops, self._group, self._backend = loops, group, group.backend
        self._trainer: Any = loops.trainer
        self._module = loops.trainer.lightning_module
        self._tracker = Tracker(loops, self._unscheduled)
        self._loaders = Loaders(loops, group.backend)
        self._rows = Rows(loops, group.index == 0)
        self._early_stops = EarlyStops(loops)
        # A checkpoint's section until Lightning has loaded its counters, and then its state until it is used.
        self._section: dict[str, Any] | None = None
        self._saved: _Saved | None = None
        self._is_tuning = False
        self._switches_at_start: dict[str, Any] = {}
        self._at_validation_start: dict[str, Any] = {}
        self._before_winding_down: dict[str, Any] = {}
        self._step_before_batch: int | None = None
        self._had_gradients = False
        loops.after_loading(lambda: self._rows.open(is_resuming=bool(self._trainer.ckpt_path)))
        loops.around_restoring_after_tuning(self._tuning)
        loops.after_restoring_counters(self._find_position)
        loops.around_fit_loop(self._run)
        loops.before_epoch(self._before_epoch)
        loops.before_batch(self._before_batch)
        loops.before_validation(self._before_validation)
        loops.before_epoch_end(self._before_epoch_end)
        loops.check_time_between_updates()

    # Following the run

    def _before_epoch(self) -> None:
        self._before_winding_down = {}  # A hook may have taken `should_stop` back.
        self._rows.keep_all_so_far()

    def _before_batch(self) -> None:
        self._had_gradients, self._step_before_batch = self._has_gradients, self._trainer.global_step

    @property
    def _has_gradients(self) -> bool:
        """Whether the last batch left gradients for a later update, since some optimizer did not step."""
        if self._tracker.is_in_batch:
            return self._had_gradients
        if self._step_before_batch is None:
            return False
        return self._trainer.global_step - self._step_before_batch < max(len(self._trainer.optimizers), 1)

    def _before_validation(self) -> None:
        if not self._trainer.sanity_checking:
            self._at_validation_start = self._small_state() | {
                "random": self._loaders.context(),
                "rows": self._rows.state(),
                "updates": accumulated.update_counts(self._module),
            }

    @contextlib.contextmanager
    def _unscheduled(self, stage: Stage) -> Iterator[None]:
        if stage is not Stage.LOGGED and not self._before_winding_down:
            self._before_winding_down = self._own_state(self._tracker.position())
        with self._rows.unscheduled():
            yield

    def _before_epoch_end(self) -> None:
        """If an epoch really ends after a stop's extra validation, leave only that validation out."""
        if (before := self._before_winding_down) and not self._tracker.is_epoch_cut_short:
            self._loaders.restore_context(before["random"])
            self._before_winding_down = {key: before[key] for key in _FROM_VALIDATION}

    # Saving

    def _switches(self) -> dict[str, Any]:
        """What hooks commonly set at an epoch's start, and no `state_dict` holds."""
        return {
            "accumulate_grad_batches": {"": self._trainer.accumulate_grad_batches},
            "training": {name: each.training for name, each in self._module.named_modules()},
            "requires_grad": {name: each.requires_grad for name, each in self._module.named_parameters()},
        }

    def _small_state(self) -> dict[str, Any]:
        switches, at_start = self._switches(), self._switches_at_start
        return self._early_stops.state() | {
            "callback_metrics": self._loops.callback_metrics(),
            "validation": self._loaders.validation_state(),
            # Only those that the run changed, so that the user may change the others.
            "switches": {
                kind: {name: on for name, on in switches[kind].items() if on != before.get(name, on)}
                for kind, before in at_start.items()
            },
        }

    def _own_state(self, position: Position) -> dict[str, Any]:
        own = self._small_state() | self._loaders.state(position, self._tracker.is_in_batch)
        validating, before = set[str](), self._at_validation_start
        if position.stage is Stage.VALIDATING:  # It will start again.
            own |= {key: before[key] for key in (*_FROM_VALIDATION, "random")}
            counts = accumulated.update_counts(self._module)
            validating = {name for name, count in counts.items() if count != before["updates"].get(name)}
        if position.stage in (Stage.VALIDATING, Stage.VALIDATION_END) and before:
            own["switches"] = before["switches"]
            validating |= self._loops.metrics_logged_in_validation()
        own["metrics"] = accumulated.metric_states(self._module, self._backend, but=validating)
        return own | {"logged": self._loops.training_results.state()}

    def section(self, seed: int) -> dict[str, Any]:
        """ddpx's part of a checkpoint. Every rank calls this."""
        if (saved := self._saved) is None:
            position = self._tracker.position()
            own = self._before_winding_down
            own = dict(own) if "data" in own else self._own_state(position) | own
            own["savers"] = {
                name: self._loops.saver_state(saver, is_saving=saver is self._tracker.caller)
                for name, saver in names_of(self._trainer).items()
                if isinstance(saver, ModelCheckpoint)
            }
            if self._before_winding_down and self._early_stops.may_be_stopping:
                # If the stop still holds on resuming, what it set off is finished instead of undone.
                own["if_stopped"] = self._own_state(position) | {"last_hooks": self._tracker.last_hooks()}
            shared: accumulated.Gradients = {}
            if self._has_gradients:
                own["gradients"], shared = accumulated.gradients(self._module, self._group)
            is_validating = position.stage is Stage.VALIDATING
            rows = self._at_validation_start["rows"] if is_validating else self._rows.state()
            saved = _Saved(position, own, shared, rows)
        return {
            "resume_version": RESUME_VERSION,
            "position": saved.position.saved(),
            "counters": self._tracker.counters(),
            "rows": saved.rows,
            "gradients": saved.gradients,
            "ranks": self._group.gather_objects(saved.own | {"seed": seed}, "saving a checkpoint"),
        }

    # Resuming

    def _tuning(self, restore: Callable[[], None]) -> None:
        """Lightning's Tuner goes back to a checkpoint of its own, and resets the loop itself."""
        self._is_tuning = True
        restore()
        self._is_tuning = False

    def load(self, section: dict[str, Any], path: str) -> int | None:
        """Return this rank's seed, if the checkpoint has one."""
        if (version := section.get("resume_version", 1)) > RESUME_VERSION:
            raise DDPXError(
                f"{path} holds its place in training in format {version}. Upgrade ddpx to resume."
            )
        if not self._is_tuning:
            self._section, self._loaders.are_held_back = section, True
        ranks = section.get("ranks", [])
        return ranks[self._group.index]["seed"] if len(ranks) == self._group.size else None

    def _find_position(self) -> None:
        if self._is_tuning or (section := self._section) is None:
            return
        self._section, ranks = None, section.get("ranks", [])
        own = ranks[self._group.index] if len(ranks) == self._group.size else None
        if section.get("counters") == self._tracker.counters():
            position, gradients = Position.loaded(section["position"]), section["gradients"]
            if own is None:
                kept = ("data", "random", "savers", "switches", *_FROM_VALIDATION)
                own = for_another_rank({key: ranks[0][key] for key in kept if key in ranks[0]})
                gradients = gradients | accumulated.mean_of([each.get("gradients", {}) for each in ranks])
            self._saved = _Saved(position, own, gradients, section["rows"])
        else:
            is_first_version = own is not None and "resume_version" not in section
            own = _from_first_version(own) if is_first_version else {"data": self._loops.loader_states()}
            self._saved = _Saved(self._tracker.guess(), own, {}, {})
        self._tracker.move_to(self._saved.position)
        self._loops.skip_sanity_check()

    def _run(self, stock: Callable[[], None]) -> None:
        self._switches_at_start = self._switches()
        if self._section is not None:  # A Tuner's trial, before the checkpoint's counters are loaded.
            self._section = None
            self._loaders.start_afresh()
        if (saved := self._saved) is None:
            stock()
            return
        is_stopped = self._is_stopped_early(saved.own)
        if is_stopped and "if_stopped" in saved.own:
            saved.own = saved.own | saved.own["if_stopped"]
            self._early_stops.restore(saved.own)
        loop = Reentry(self._tracker, saved.position, saved.own.get("last_hooks"))
        loop.turn_restarting_off()
        self._loaders.set_up_again(saved.own["data"], saved.own.get("validation"))
        if self._trainer.should_stop and not loop.has_steps_left:  # A hook has called the run off.
            return
        self._trainer.should_stop |= is_stopped
        if loop.has_work:
            self._rows.restore(saved.rows, keeps_unscheduled=is_stopped)
            loop.run(lambda: self._restore(saved), has_metrics="logged" in saved.own)

    def _is_stopped_early(self, own: dict[str, Any]) -> bool:
        is_stopped = any(self._group.gather_objects(self._early_stops.restore(own), "resuming"))
        if is_stopped and self._group.index == 0:
            log.info("EarlyStopping has ended this run. To train on, raise its patience or remove it.")
        return is_stopped

    def _restore(self, saved: _Saved) -> None:
        own, module, self._saved = saved.own, self._module, None
        owners: dict[str, dict[str, Any]] = {
            "accumulate_grad_batches": {"": self._trainer},
            "training": dict(module.named_modules()),
            "requires_grad": dict(module.named_parameters()),
        }
        for kind, changed in own.get("switches", {}).items():
            for name in changed.keys() & owners[kind].keys():
                setattr(owners[kind][name], kind, changed[name])
        self._early_stops.restore(own)  # Again, since `on_train_start` may have reset a callback.
        callbacks = names_of(self._trainer)
        for name, state in own.get("savers", {}).items():
            if name in callbacks:
                vars(callbacks[name]).update(state)
        if gradients := saved.gradients | own.get("gradients", {}):
            accumulated.restore_gradients(module, gradients, self._backend)
        if saved.gradients or "gradients" in own:
            self._step_before_batch = self._trainer.global_step
        accumulated.restore_metrics(module, own.get("metrics", {}))
        self._loops.training_results.restore(own.get("logged", []), module, self._trainer.strategy.reduce)
        self._loops.restore_callback_metrics(own.get("callback_metrics", {}))
        self._loaders.go_to(saved.position, own["data"], own.get("random"))
        self._before_validation()  # For a checkpoint in the hooks that end one.


def _from_first_version(own: Any) -> dict[str, Any]:
    return {
        "data": {"states": own["loaders"], "epoch_start": own.get("random_at_epoch_start")},
        "random": own.get("random"),
        "callback_metrics": own.get("metrics", {}),
    }
