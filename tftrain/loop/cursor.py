"""Opens a call's data at the place where the run stands."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from tftrain import compat
from tftrain.compat import keras
from tftrain.data import batches, sources
from tftrain.data.batches import BatchFormat
from tftrain.data.feed import Chunk, Feed
from tftrain.data.seeds import Seeds
from tftrain.data.sources import Reading, Source
from tftrain.data.streams import Place, Stream
from tftrain.errors import DataError, warn
from tftrain.run.options import Request
from tftrain.run.run import Run


class Supply:
    """The roles are "train", "val", and "data" for `evaluate`."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.feed: Feed | None = None  # It outlives a call that stops within an epoch.
        self._fed: tuple[Any, int | None] = None, None
        self._peeked: Source | None = None
        self._warned_of_extras = False
        self._warned_inexact = self._warned_unseen = False
        self._endless: Source | None = None
        self._finite: Any = None  # Data of unknown length that has been seen to end.
        self.preprocesses = True

    def reset(self) -> None:
        self.drop_feed()
        self._endless = None

    def check(self, request: Request) -> None:
        """Refuse what can be told without reading, before anything is touched."""
        for role in ("train", "val"):
            data = getattr(request, role)
            if not sources.is_function(data) and (data is not None or role == "train"):
                self._checked(self._source(request, role), request, role)

    def build_model(self, request: Request, role: str) -> None:
        """A model without an `Input` gets its weights from a first batch."""
        setup = self._run.setup
        has_call = isinstance(setup.model, keras.Sequential) or compat.overrides(setup.model, "call")
        if compat.is_built(setup.model) or not has_call or vars(setup.model).get("_tftrain_called"):
            return
        source = self._source(request, role)
        self._peeked = source if isinstance(source, sources.IteratorSource) else None
        batch = Chunk.of(source.sample()).batch(0)
        with setup.replicas.scope():
            setup.model(batches.rebuild(batch.form.layout, iter(batch.leaves))[0], training=False)
        vars(setup.model)["_tftrain_called"] = True

    def open(self, request: Request, role: str) -> Source:
        source = self._checked(self._source(request, role), request, role)
        peeked, progress = self._peeked, self._run.progress
        if peeked is not None and peeked.data is source.data:
            self._peeked, peeked.reading, source = None, source.reading, peeked
        resumed = role in self._run.pending.get("catch_up", ())
        if resumed:
            self._run.pending["catch_up"].remove(role)
            passes, size = progress.passes.get(role, (0, None))
            if passes and size == source.size() and not sources.makes_new_data(getattr(request, role), source):
                source.catch_up(passes)
            restarts = isinstance(source, sources.IteratorSource) and source.data is not request.train
            if role == "train" and not restarts and (why := source.why_inexact()):
                self._warn_inexact(request, why)
        return self._going_on(request, source, resumed) if role == "train" and source.reading.steps else source

    def finish_epoch(self, source: Source | None = None) -> None:
        """Move on in endless data, by a whole epoch even if this one was stopped early."""
        progress = self._run.progress
        if isinstance(source, Stream):
            progress.stream = tuple(source.place) if source.endless else None
            if source.left_over is not None:
                self._finite = source.data
                self._warn_of_unseen(source._source, source.left_over)
        if source is not None and source.endless and progress.stream is not None:
            opened, batches, checksum = progress.stream
            progress.stream = opened, batches + (source.length() or 0), checksum

    def _going_on(self, request: Request, source: Source, resumed: bool) -> Source:
        """With `steps`, endless data goes on where the last epoch stopped."""
        progress, known, size = self._run.progress, self._endless, source.size()
        restarts = size is not None or source.data is self._finite or isinstance(source, sources.IteratorSource)
        if not restarts and sources.is_function(request.train):
            restarts = not source.endless or sources.makes_new_data(request.train, source)
        if restarts:
            self._endless = progress.stream = None
            if not sources.is_function(request.train):
                self._warn_of_unseen(source, (size or 0) - (source.length() or 0) if size else 0)
            return source
        same = known is not None and known.data is source.data
        place = Place(*progress.stream) if progress.stream and (same or resumed) else None
        if isinstance(source, sources.IndexedSource):
            progress.stream = tuple(place or Place(progress.epoch, 0, None))
            source.offset = progress.stream[1]
        elif same and isinstance(known, Stream) and place:
            known.reading, known.place, source = source.reading, place, known
        else:
            stream = Stream(source, place)
            if place and not stream.is_the_saved_data():
                if not progress.ended:
                    self._warn_inexact(
                        request, "it does not begin with the batch that it began with, so it starts anew"
                    )
                source.reading = stream.reading
                stream, progress.stream = Stream(source), None
            source = stream
        self._endless = source
        return source

    def _warn_of_unseen(self, source: Source, unseen: int) -> None:
        if unseen > 0 and not self._warned_unseen and not source.reshuffles():
            self._warned_unseen, reading = True, source.reading
            warn(
                f"{reading.role} restarts each epoch, and {reading.steps_name}={reading.steps} takes only its first "
                f"batches. Unless it reshuffles, the other {unseen} are never seen. To go on where an epoch stopped, "
                "make it endless, as with .repeat()."
            )

    def unfinished_source(self, request: Request) -> Source | None:
        """Of the epoch that an earlier call left, if this call can go on with what was read ahead."""
        data, steps = self._fed
        if self.feed and not self.feed.failed and steps == request.steps and sources.is_same(data, request.train):
            return self.feed.source
        self.drop_feed()
        return None

    def training_feed(self, request: Request, source: Source) -> Feed:
        progress = self._run.progress
        if self.feed is None:
            if not progress.position:
                self.note_passes("train", source)
            self.feed = self.feed_of(source, progress.position, progress.checksum)
            self._fed = request.train, request.steps
        return self.feed

    def feed_of(self, source: Source, start: int = 0, checksum: int | None = None) -> Feed:
        return Feed(source, self._run.setup.replicas.prefetch_device, start, checksum)

    def check_replay(self, request: Request) -> None:
        if self.feed is not None and self.feed.replay_differs:
            self._warn_inexact(
                request,
                "its replay gave other batches than the first time. Draw its randomness from NumPy's or "
                "Python's global generator, or pass a function `epoch -> data` that seeds by the epoch",
            )

    def note_passes(self, role: str, source: Source) -> None:
        self._run.progress.passes[role] = source.passes, source.size()
        self._warned_of_extras |= source.reading.format.warned

    def note_position(self) -> None:
        if self.feed is not None:
            self._run.progress.checksum = self.feed.last_checksum()

    def drop_feed(self) -> None:
        feed, self.feed, self._fed = self.feed, None, (None, None)
        if feed is not None:
            feed.close()

    def _source(self, request: Request, role: str) -> Source:
        setup, progress, training = self._run.setup, self._run.progress, role == "train"
        batch_size, shuffle = request.batch_size_at(progress.epoch), request.shuffle
        if progress.begun and role != "data":
            batch_size, shuffle = progress.order
        batch_format = BatchFormat(
            unpack=self._run.options.unpack,
            preprocess=compat.preprocessor(setup.model) if self.preprocesses else None,
            keeps_sparse=setup.replicas.count == 1,
            float_dtype=setup.float_dtype(),
            needs_targets=setup.needs_targets(),
            ignore_extras=request.classic,
            warned=self._warned_of_extras or (not training and self.feed is not None),
        )
        reading = Reading(
            role=request.spelling(role),
            steps_name=request.spelling("val_steps" if role == "val" else "steps"),
            format=batch_format,
            seeds=Seeds(*progress.seeds),
            workers=setup.replicas.workers,
            epoch=progress.epoch,
            batch_size=batch_size,
            shuffle=shuffle and training,
            steps=request.val_steps if role == "val" else request.steps,
            read_ahead=self._run.options.read_ahead,
        )
        return sources.open_source(request.val if role == "val" else request.train, reading)

    def _checked(self, source: Source, request: Request, role: str) -> Source:
        limited = role == "train" and (request.max_steps or request.max_time)
        if source.length() is None and source.endless and not limited:
            reading = source.reading
            raise DataError(f"{reading.role} never ends, so pass {reading.steps_name}, the batches of one pass.")
        if role == "train" and self._run.rate.every_step and source.length() is None:
            raise ValueError(f"A per_step schedule needs the length of an epoch. Pass {source.reading.steps_name}.")
        if isinstance(source.data, (tuple, Mapping)) or tf.is_tensor(source.data):
            _check_arrays(source)
        return source

    def _warn_inexact(self, request: Request, why: str) -> None:
        if not self._warned_inexact:
            self._warned_inexact = True
            name = request.spelling("train")
            warn(f"The run goes on, but not on exactly the batches of an uninterrupted one. About {name}: {why}.")


def _check_arrays(source: Source) -> None:
    batch_format = source.reading.format
    if not batch_format.transforms and not batch_format.ignore_extras:
        batch_format.parts(source.data)
