"""A run together with its folder, its data and its listeners, and the one status that says what is safe to do."""

import contextlib
import enum
import json
import math
import time
from collections.abc import Iterator

from tftrain import compat, history
from tftrain.checkpoint import opening, resuming, state
from tftrain.checkpoint.saver import Saver
from tftrain.engine import memory
from tftrain.engine.learner import Learner
from tftrain.engine.stash import Stash
from tftrain.errors import CheckpointError, NonFiniteError
from tftrain.loop.consensus import Consensus
from tftrain.loop.cursor import Cursor
from tftrain.loop.dispatch import Dispatcher
from tftrain.reporting.reporter import Reporter
from tftrain.run.call_history import CallHistory
from tftrain.run.callbacks import Callbacks
from tftrain.run.means import Means
from tftrain.run.options import Options
from tftrain.run.request import Request
from tftrain.run.run import Run
from tftrain.storage import weights
from tftrain.storage.folder import LOG, TENSORBOARD
from tftrain.support.signals import SecondInterrupt


class Status(enum.Enum):
    CLOSED = "The next call finds its run in the folder, or begins one."
    OPEN = "The run is in memory, between two phases."
    IN_PHASE = "`on_train_begin` has fired, and `on_train_end` has not."
    TORN = "The variables are ahead of the counters, so a state that was saved now could not be resumed."


class OpenRun(Run):
    def __init__(self, learner: Learner, options: Options) -> None:
        self.reporter = Reporter()
        super().__init__(learner, options)
        self.status, self.request = Status.CLOSED, Request()
        self.saver, self.cursor, self.consensus = Saver(self, self.reporter), Cursor(self), Consensus(self)
        self.dispatcher = Dispatcher(self, self.reporter)
        self.params: dict[str, object] = {}  # As callbacks get them.
        self.validated_metrics = Stash()  # As the latest validation of a `tftrain.fit` left them.

    def configure(self, options: Options) -> None:
        super().configure(options)
        self.reporter.configure(options.verbose if self.learner.replicas.is_chief else 0, options.log_every)

    @contextlib.contextmanager
    def opened(self, request: Request) -> Iterator[None]:
        """However the block ends, what has been trained is on disk afterwards."""
        began, self.request = time.monotonic(), request
        self.learner.class_weight = request.class_weight
        self.follow_model()
        self.learner.require_optimizer()
        self.cursor.check(request)
        self.cursor.build_model(request, "train")
        self.follow_model()  # It may have just got its layers.
        self.learner.follow_factors()
        with memory.explained(), self.consensus.signals.deferred(), self.flushing():
            self._open(request)
            self.consensus.limit_time(began + (request.max_time or math.inf))
            try:
                yield
            except BaseException as error:
                self._save_after(error)
                raise
            finally:
                if self.saver.folder and self.status is not Status.CLOSED:
                    self.hyperparameters.end_call()
                    resuming.note_left(self)

    @contextlib.contextmanager
    def flushing(self) -> Iterator[None]:
        """Leave nothing unwritten. The folder stays locked only for a phase that goes on."""
        goes_on = False
        try:
            yield
            goes_on = self.status is Status.IN_PHASE
        finally:
            try:
                self.reporter.close(phase_ended=not goes_on)
            finally:
                self.saver.wait(release=not goes_on)

    @contextlib.contextmanager
    def changing(self, then: Status = Status.IN_PHASE) -> Iterator[None]:
        """For work that moves the variables and the counters, one after the other."""
        self.status = Status.TORN
        yield
        self.status = then

    def enter_phase(self) -> None:
        self.status = Status.IN_PHASE
        self.progress.begin_phase(self.request.limits, self.request.start.optimizer_origin)

    @property
    def epoch(self) -> int:
        """As the call counts it, and as its callbacks, schedule and messages see it."""
        return self.progress.epoch - self.request.call.shift

    @property
    def epochs(self) -> int | None:
        return self.request.epochs and self.request.epochs - self.request.call.shift

    def show_history(self) -> None:
        """Callbacks look for it on the model."""
        shown = self.history
        if self.request.number is not None:
            shown = CallHistory(self.history, self.request, self.progress, self.model, self.params)
        vars(self.model)["history"] = shown

    def has_work(self) -> bool:
        return self.request.has_work(self.progress)

    def emit(self, hook: str, *args: object, means: Means | None = None, to: Callbacks | None = None) -> None:
        """Callbacks may read the running `means`, or evaluate the model with the very metrics that hold them."""

        def before_reset() -> None:
            stash.add_metrics(self.learner.metric_objects())
            self.learner.reset_metrics()

        if (to := to or self.callbacks).listens(hook):
            running = compat.running_metrics(self.model, (means or self.progress.means).result, before_reset)
            with self.reporter.timings("callbacks"), Stash() as stash, running:
                to.emit(hook, *args)

    def averaged_weights(self) -> contextlib.AbstractContextManager[None]:
        return self.final_weights.averaged(may_be_assigned=bool(self.callbacks.all))

    def save_state(self) -> None:
        self.cursor.note_position()
        comes_first = self.saver.needs_state
        with self.saver.collecting():
            self.saver.add_new_points()
            self.saver.add_state()
        if comes_first:  # An upload would otherwise merge it with the files that come after it.
            self.saver.wait()

    def lock_again(self) -> None:
        if self.saver.own_folder:
            self.saver.own_folder.acquire()
            with self.saver.collecting():
                self.saver.ready_folder()
            self.saver.write_what_is_due()

    def _open(self, request: Request) -> None:
        start, folder = request.start, self.saver.own_folder
        self.settings.note_request(request)
        if self.saver.folder or self.progress.begun:
            self.hyperparameters.look(self.callbacks.users_hooks(), [layer for layer, _ in self.frozen])
        goes_back = request.resume is not True or (start.epoch is not None and start.epoch < self.progress.epoch)
        if self.status is Status.CLOSED or goes_back:
            sizes = self._load(request)
        else:
            self.lock_again()
            sizes, differs = None, start.new_optimizer or self.trainable != self.learner.trainable()
            if start.epoch is not None and self.progress.ended and differs:
                self.begin_stage()
        request = self.request = request.within(self.progress)
        if request.number == len(self.progress.calls):
            self.cursor.begin_call(request)
            self.begin_call(request.call)
            self.status = Status.OPEN
        if self.saver.folder and request.number is not None and request.number not in self.progress.bounds:
            self.progress.note_bound(request.number, weights.checksum(self.model))
        if start.epoch is not None and start.epoch > self.progress.epoch:
            self._skip_to(start.epoch)
        self.reporter.write_events(folder.path / TENSORBOARD if folder and self.options.tensorboard else None, sizes)
        if self.saver.folder:
            self.hyperparameters.begin_call(self.progress.ended)
        if not request.is_done(self.progress):
            with self.saver.collecting():
                self.saver.add_config(json.dumps(self.settings.values, indent=2, ensure_ascii=False) + "\n")
        elif sizes is not None:
            self.cursor.pass_through(request)
            if start.epoch is None and (not self.progress.ended or request.is_behind(self.progress)):
                self.status = Status.CLOSED  # What the script does on its way to the later call has been done.
            if request.epochs and start.epoch is None and request.is_behind(self.progress):
                history.keep_before(self.history, request.epochs)
        self.saver.wait()

    def _load(self, request: Request) -> dict[str, int]:
        """Returns how much of TensorBoard's files belongs to the run."""
        start, saver, reporter = request.start, self.saver, self.reporter
        saver.reset()
        if saver.folder is not None:
            opening.lock(saver.folder, self.learner.replicas.workers)
        if saver.own_folder is not None:
            reporter.log_to(saver.own_folder.path / LOG)
        self.status = Status.CLOSED
        saved, restores = opening.find(saver.folder, request), start.epoch is None or start.saved is not None
        if saved is None:
            opening.begin(self, saver, reporter, request)
        else:
            request = request.within(progress := state.progress_of(saved.state))
            if not restores:
                opening.continue_history(self, reporter, saved)
            elif request.number == len(progress.calls):  # A new call takes the model and the optimizer as they are.
                state.restore_records(self, saved.state)
                self.hyperparameters.reset()
                restores = False
            elif start.epoch is None and not request.chosen_state and request.is_behind(progress):
                resuming.pass_through(self, saved, request)
            else:
                resuming.resume(self, reporter, saved, request)
            self.progress.set_stopped(self.progress.stopped and not request.chosen_state)
            opening.tidy(self, saver, reporter, saved, chosen=request.chosen_state is not None)
        self.cursor.reset(resumed=saved is not None and restores)
        saver.mark_saved()
        self.status = Status.OPEN
        return (saved and saved.state["events"]) or {}

    def _skip_to(self, epoch: int) -> None:
        """As after an early stop of the first of two stages."""
        if self.progress.ended:
            self.begin_stage()
        self.cursor.drop_feed()
        self.runners["train"].end_group()
        self.move_to_epoch(epoch)

    def _save_after(self, error: BaseException) -> None:
        self.cursor.interrupt()
        if self.status is Status.TORN:  # The next call goes on from a state, if there is one.
            self.status = Status.CLOSED if self.saver.folder and self.saver.folder.state_names() else Status.IN_PHASE
            self.cursor.drop_feed()
        elif not isinstance(error, (SecondInterrupt, CheckpointError)):
            if self.saver.has_unsaved_steps() or isinstance(error, NonFiniteError):
                self.save_state()
            if self.saver.own_folder and self.progress.step:
                self.reporter.display.close()
                self.reporter.say(f"Stopped after step {self.progress.step}. Run again to go on from there.")
