"""This puts a checkpoint's records in its file, from one rank or from all together."""

import functools
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch

from torchfoo._train.checkpoints import archive, background, files, writer
from torchfoo._train.checkpoints.agreement import failing_together
from torchfoo._train.checkpoints.archive import Record
from torchfoo._train.checkpoints.host_copy import FileLocation
from torchfoo._train.collectives import transfer
from torchfoo._train.models import sharded

Shards = list[tuple[Any, str | None]]  # each DTensor, with its record's name in a rank that writes


class Destination(NamedTuple):
    """This says where and how a checkpoint is to be saved."""

    path: Path  # as the user has named it
    keep: int
    wait: bool

    def save(self, records: list[Record]) -> None:
        """Save records that all have their data, with no other rank's help."""
        write = functools.partial(self._write, self._target())
        if self.wait:
            write(records)
        else:
            background.start(functools.partial(write, [each.copy() for each in records]))

    def _target(self) -> Path:
        return Path(os.path.realpath(self.path))

    def _write(self, target: Path, records: list[Record]) -> None:
        with self._naming_errors(), files.replacing(target, self.keep) as file:
            writer.write(file, records)

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            text = f"can't save the checkpoint: {error.strerror or error}"
            raise OSError(error.errno, text, str(self.path)) from error

    def save_together(self, records: list[Record], shards: Shards) -> None:
        """Save with every rank's shards. Only a rank that writes has `records`."""
        if self.wait:
            self._write_together(records, shards)
            return
        full_tensors = {}
        for tensor, name in shards:
            full = sharded.gather(tensor)
            with failing_together():
                if name:
                    full_tensors[name] = archive.copy_to_cpu(_as_bytes(full))
            del full  # before the next is gathered
        with failing_together():
            if records:
                self.save(
                    [each._replace(data=full_tensors.get(each.name, each.data)) for each in records]
                )

    def _write_together(self, records: list[Record], shards: Shards) -> None:
        layout = writer.Layout(records)
        starts = [layout.starts[name] if name else None for _, name in shards]
        with ExitStack() as replacing:
            file = None
            with failing_together(), self._naming_errors():
                if records:
                    file = replacing.enter_context(files.replacing(self._target(), self.keep))
            spans, done = self._write_own_rows(file, shards, starts)
            for index, (tensor, _) in enumerate(shards):
                if index not in done:
                    spans += self._write_gathered(file, tensor, starts[index])
            with failing_together() as on_progress, self._naming_errors():
                if file:
                    with writer.Output(file, on_progress) as output:
                        spans += layout.write_data(output)
                    layout.write_directory(file, spans)
                    replacing.close()

    def _write_own_rows(
        self, file: IO[bytes] | None, shards: Shards, starts: list[int | None]
    ) -> tuple[list[writer.Span], set[int]]:
        """Have each rank write its own shards, if all are on the host of the one file.

        Return all ranks' spans, and the indices of the shards that this has dealt with.
        """
        if not shards:
            return [], set()
        own = (FileLocation.of(file, os.path.basename(file.name)), starts) if file else None
        (location, starts), *others = filter(None, transfer.gather_small(own, "save_checkpoint"))
        if not all(
            transfer.gather_small(location.can_be_opened() and not others, "save_checkpoint")
        ):
            return [], set()
        rows = {index: sharded.own_rows(tensor) for index, (tensor, _) in enumerate(shards)}
        spans = []
        with (
            failing_together() as on_progress,
            self._naming_errors(),
            open(location.path, "r+b") as shared,
            writer.Output(shared, on_progress) as output,
        ):
            for start, part in zip(starts, rows.values(), strict=True):
                if part and start is not None:
                    spans.append(output.write(start + part.offset, _as_bytes(part.tensor)))
        by_rank = transfer.gather_small(spans, "save_checkpoint")
        return [span for each in by_rank for span in each], {i for i, part in rows.items() if part}

    def _write_gathered(
        self, file: IO[bytes] | None, tensor: Any, start: int | None
    ) -> list[writer.Span]:
        full = sharded.gather(tensor)
        # The other ranks wait here. Under nccl they would otherwise queue all gathers at once, and
        # the last would have to wait for the whole file to be written.
        with failing_together() as on_progress, self._naming_errors():
            if not file or start is None:
                return []
            with writer.Output(file, on_progress) as output:
                return [output.write(start, _as_bytes(full))]


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().reshape(-1).contiguous().view(torch.uint8)
