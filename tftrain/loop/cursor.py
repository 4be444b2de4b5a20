"""Opens a call's data at the place where the run stands."""

import contextlib
from collections.abc import Iterator, Mapping

import tensorflow as tf

from tftrain import compat
from tftrain.compat import keras
from tftrain.compat.types import Data
from tftrain.data import batches, sources
from tftrain.data.batches import BatchFormat
from tftrain.data.feed import Chunk, Feed
from tftrain.data.seeds import Seeds
from tftrain.data.sources import Reading, Source
from tftrain.data.streams import Place, Stream
from tftrain.errors import DataError, warn
from tftrain.run.request import Request
from tftrain.run.run import Run
from tftrain.support.notes import notes


class Cursor:
    """The roles are "train", "val", and "data" for `evaluate`."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._feed: Feed | None = None  # It outlives a call that stops within an epoch.
        self._fed: tuple[Data | None, int | None] = None, None
        self._peeked: Source | None = None
        self._finite: Data | None = None  # Data of unknown length that has been seen to end.
        self._said: set[str] = set()
        self.reset(resumed=False)

    def reset(self, resumed: bool) -> None:
        self.drop_feed()
        self._latest: Source | None = None  # Of the training data.
        self._behind = {"train", "val"} if resumed else set()  # The data that has to catch up with the run.

    def check(self, request: Request) -> None:
        """Refuse what can be told without reading, before anything is touched."""
        for role, data in (("train", request.train), ("val", request.val)):
            if not sources.is_function(data) and (data is not None or role == "train"):
                self._checked(self.source(request, role), request, role)

    def build_model(self, request: Request, role: str) -> None:
        """A model without an `Input` gets its weights from a first batch."""
        model = self._run.model
        has_call = isinstance(model, keras.Sequential) or compat.overrides(model, "call")
        if compat.is_built(model) or not has_call or notes(model).was_called:
            return
        source = self.source(request, role)
        self._peeked = source if isinstance(source, sources.IteratorSource) else None
        batch = Chunk.of(source.sample()).batch(0)
        with self._run.learner.replicas.scope():
            model(batches.rebuild(batch.form.layout, iter(batch.leaves))[0], training=False)
        notes(model).was_called = True

    def open(self, request: Request, role: str) -> Source:
        source, peeked = self._checked(self.source(request, role), request, role), self._peeked
        if peeked is not None and peeked.data is source.data:
            self._peeked, peeked.reading, source = None, source.reading, peeked
        if role in self._behind:
            self._behind.remove(role)
            passes, size = self._run.progress.passes.get(role, (0, None))
            if passes and size == source.size() and not sources.makes_new_data(getattr(request, role), source):
                source.catch_up(passes)
            restarts = isinstance(source, sources.IteratorSource) and source.data is not request.train
            if role == "train" and not restarts and (why := source.why_inexact()):
                self._warn_inexact(request, why)
        return source

    @contextlib.contextmanager
    def reading(self, request: Request, role: str) -> Iterator[Feed]:
        """One whole pass."""
        source = self.open(request, role)
        with contextlib.closing(Feed(source, self._run.learner.replicas.prefetch_device)) as feed:
            yield feed
        if role == "val":
            self._run.progress.note_passes(role, source.passes, source.size())

    def training_source(self, request: Request) -> Source:
        """That of the epoch which an earlier call left, if this call can go on with what was read ahead."""
        data, steps = self._fed
        if self._feed and not self._feed.failed and steps == request.steps and sources.is_same(data, request.train):
            return self._feed.source
        self.drop_feed()
        resumed, source = "train" in self._behind, self.open(request, "train")
        self._latest = self._going_on(request, source, resumed) if request.steps else source
        return self._latest

    def training_feed(self, request: Request, source: Source) -> Feed:
        progress = self._run.progress
        if self._feed is None:
            if not progress.position:
                progress.note_passes("train", source.passes, source.size())
            self._feed = Feed(source, self._run.learner.replicas.prefetch_device, progress.position, progress.checksum)
            self._fed = request.train, request.steps
            self.note_position()
        return self._feed

    def check_replay(self, request: Request) -> None:
        if self._feed is not None and self._feed.replay_differs:
            self._warn_inexact(
                request,
                "its replay gave other batches than the first time. Draw its randomness from NumPy's or "
                "Python's global generator, or pass a function `epoch -> data` that seeds by the epoch",
            )

    def note_position(self) -> None:
        if self._feed is not None:
            self._run.progress.note_position(self._feed.position, self._feed.last_checksum())

    def pause(self) -> None:
        if self._feed is not None:
            self._feed.pause()

    def drop_feed(self) -> None:
        feed, self._feed, self._fed = self._feed, None, (None, None)
        if feed is not None:
            feed.close()

    def finish_epoch(self) -> None:
        """Endless data moves on by a whole epoch, even if this one was stopped early."""
        progress, source = self._run.progress, self._latest
        assert source is not None
        progress.note_passes("train", source.passes, source.size())
        place = source.place if isinstance(source, Stream) else progress.stream and Place(*progress.stream)
        moved = (place.opened, place.batches + (source.length() or 0), place.checksum) if place else None
        progress.note_stream(moved if source.endless else None)
        if isinstance(source, Stream) and source.left_over is not None:
            self._finite = source.data
            self._warn_of_unseen(source, source.left_over)

    def source(self, request: Request, role: str) -> Source:
        run, progress, wording = self._run, self._run.progress, request.wording
        asked = request.batch_size_at(progress.epoch), request.shuffle
        batch_size, shuffle = progress.order if progress.begun and role != "data" else asked
        batch_format = BatchFormat(
            unpack=run.options.unpack,
            preprocess=compat.preprocessor(run.model) if run.options.preprocess else None,
            keeps_sparse=run.learner.replicas.count == 1,
            float_dtype=run.learner.float_dtype(),
            needs_targets=run.learner.needs_targets(),
            ignore_extras=(lambda message: self._warn_once("extras", message)) if request.ignore_extras else None,
        )
        reading = Reading(
            role=getattr(wording, role, role),
            steps_name=wording.val_steps if role == "val" else wording.steps,
            format=batch_format,
            seeds=Seeds(*progress.seeds),
            workers=run.learner.replicas.workers,
            epoch=progress.epoch,
            batch_size=batch_size,
            shuffle=shuffle and role == "train",
            steps=request.val_steps if role == "val" else request.steps,
            read_ahead=run.options.read_ahead,
        )
        return sources.open_source(request.val if role == "val" else request.train, reading)

    def _going_on(self, request: Request, source: Source, resumed: bool) -> Source:
        """With `steps`, endless data goes on where the last epoch stopped."""
        progress, latest, size = self._run.progress, self._latest, source.size()
        is_called = sources.is_function(request.train)
        if size is not None and not is_called:
            self._warn_of_unseen(source, size - (source.length() or 0))
        if size is not None or source.data is self._finite or isinstance(source, sources.IteratorSource):
            return source
        if is_called and (not source.endless or sources.makes_new_data(request.train, source)):
            return source
        same = latest is not None and latest.data is source.data
        place = Place(*progress.stream) if progress.stream and (same or resumed) else None
        if isinstance(source, sources.IndexedSource):
            source.offset = place.batches if place else 0
            progress.note_stream((progress.epoch, source.offset, None))
            return source
        if same and place and isinstance(latest, Stream):
            latest.reading, latest.place = source.reading, place
            return latest
        stream = Stream(source, place)
        if place is None or stream.is_the_saved_data():
            return stream
        if not progress.ended:
            self._warn_inexact(request, "it does not begin with the batch that it began with, so it starts anew")
        source.reading = stream.reading
        return Stream(source)

    def _checked(self, source: Source, request: Request, role: str) -> Source:
        limited, reading = role == "train" and (request.max_steps or request.max_time), source.reading
        if source.length() is None and source.endless and not limited:
            raise DataError(f"{reading.role} never ends, so pass {reading.steps_name}, the batches of one pass.")
        if role == "train" and self._run.learner.rate.every_step and source.length() is None:
            raise ValueError(f"A per_step schedule needs the length of an epoch. Pass {reading.steps_name}.")
        are_arrays = isinstance(source.data, (tuple, Mapping)) or tf.is_tensor(source.data)
        if are_arrays and not reading.format.transforms and not request.ignore_extras:
            reading.format.parts(source.data)
        return source

    def _warn_of_unseen(self, source: Source, unseen: int) -> None:
        reading = source.reading
        if unseen > 0 and "unseen" not in self._said and not source.reshuffles():
            self._warn_once(
                "unseen",
                f"{reading.role} restarts each epoch, and {reading.steps_name}={reading.steps} takes only its first "
                f"batches. Unless it reshuffles, the other {unseen} are never seen. To go on where an epoch stopped, "
                "make it endless, as with .repeat().",
            )

    def _warn_inexact(self, request: Request, why: str) -> None:
        about = f"About {request.wording.train}: {why}."
        self._warn_once("inexact", f"The run goes on, but not on exactly the batches of an uninterrupted one. {about}")

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            warn(message)
