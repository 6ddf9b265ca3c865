"""Opening the checkpoint that a loader names, so that its tensors can be read one at a time."""

from __future__ import annotations

import os
import struct
import sys
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import BinaryIO

import attrs
import torch

from placement.checkpoints import packings, weight_names
from placement.checkpoints.headers import StoredTensor
from placement.checkpoints.packings import Outlines
from placement.errors import StateError, first_line
from placement.runtime.libraries import subclasses, torch_private
from placement.runtime.libraries.quantizers import unpacking
from placement.runtime.libraries.single_file.views import View
from placement.runtime.loading.entries import Entry, Extent, WeightFile
from placement.runtime.loading.slices import joined

Loader = str | os.PathLike[str] | Callable[[], Mapping[str, torch.Tensor]]


@attrs.frozen
class StoredWeights:
    """An opened checkpoint, whose tensors are read one at a time."""

    label: str
    entries: Mapping[str, Entry]
    stamp: object
    """Equal for as long as the files are untouched. A callable has none."""
    held: frozenset[int] = frozenset()
    """The ids of the tensors in a callable's state dict, which a module may hold as well."""
    gguf_architecture: str | None = None

    @property
    def outlines(self) -> Outlines:
        return {key: (entry.stored_as, entry.shape) for key, entry in self.entries.items()}


def open_weights(
    loader: Loader, variant: str | None = None, library: str = "diffusers"
) -> StoredWeights:
    """In a folder, the checkpoint is the one that `library` would read."""
    if callable(loader):
        label = f"the loader {getattr(loader, '__name__', type(loader).__name__)}()"
        state = _state_dict(loader(), label)
        inner = [tensor for value in state.values() for _, tensor in subclasses.payload(value)]
        held = frozenset(map(id, [*state.values(), *inner]))
        return StoredWeights(label, _entries(state, label), None, held)
    main = Path(loader)
    if main.is_dir():
        main = weight_names.find_weights(main, variant, library)
    entries: dict[str, Entry] = {}
    files, architecture = [], None
    for path in weight_names.shards_of(main):
        try:
            with weight_names.open_file(path) as stream:
                files.append(file := WeightFile.of(path, stream))
                if read_header := weight_names.header_reader(path):
                    tensors, architecture = read_header(path, stream)
                    entries |= {key: _entry(file, stored) for key, stored in tensors.items()}
                else:
                    entries |= _pickled(file, stream)
        except OSError as error:
            raise weight_names.unreadable(path, error) from None
    return StoredWeights(str(main), entries, tuple(files), gguf_architecture=architecture)


def _entry(file: WeightFile, stored: StoredTensor) -> Entry:
    label, extents = str(file.path), (Extent(file, stored.start, stored.nbytes),)
    if not packings.is_gguf(stored.dtype):
        return Entry.in_file(label, stored.shape, getattr(torch, stored.dtype), extents)
    blocks = Entry.in_file(
        label, unpacking.byte_shape(stored.dtype, stored.shape), torch.uint8, extents
    )
    return Entry.of_packed(stored.shape, stored.dtype, blocks)


def _pickled(file: WeightFile, stream: BinaryIO) -> dict[str, Entry]:
    if entries := _pickled_in_place(file, stream):
        return entries
    label = str(file.path)
    try:
        stream.seek(0)
        data = torch.load(stream, "cpu", weights_only=True, mmap=False)
    except Exception as error:
        raise StateError(
            f"{label}: is damaged, or holds more than weights ({first_line(error)})."
        ) from None
    return _entries(_state_dict(data, label), label)


def _pickled_in_place(file: WeightFile, stream: BinaryIO) -> dict[str, Entry] | None:
    """The entries of a `torch.save`, or `None` if its tensors are not plain bytes in the file.

    They are not in the format from before torch 1.6, in a compressed one, or if quantised.
    """
    try:
        records = _zip_records(stream)
        stream.seek(0)
        state = _state_dict(torch_private.load_without_data(stream), str(file.path))
    except Exception:  # Loading it in full either works, or says what is wrong with it.
        return None
    entries = {}
    for key, tensor in state.items():
        start = torch_private.checkpoint_offset(tensor)
        # torch works the offsets out, and is wrong about an archive that was packed again.
        if start is None or records.get(start) != tensor.untyped_storage().nbytes():
            return None
        extent = Extent(file, start, records[start])
        count = extent.nbytes // tensor.itemsize
        storage = Entry.in_file(str(file.path), (count,), tensor.dtype, (extent,))
        view = View(key, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())
        entries[key] = joined(view.shape, [(storage, view)])
    return entries


def _zip_records(stream: BinaryIO) -> dict[int, int]:
    """The size of each file in an archive that can be read where it lies, by its offset."""
    records = {}
    with zipfile.ZipFile(stream) as archive:
        for record in archive.infolist():
            is_byte_order = record.filename.endswith("/byteorder")
            if is_byte_order and archive.read(record).decode() != sys.byteorder:
                raise ValueError("its bytes must be swapped")
            if record.compress_type == zipfile.ZIP_STORED:
                # A record's header has 30 bytes, and ends with the lengths of two more fields.
                stream.seek(record.header_offset + 26)
                fields = sum(struct.unpack("<HH", stream.read(4)))
                records[record.header_offset + 30 + fields] = record.file_size
    return records


def _state_dict(data: object, label: str) -> dict[str, torch.Tensor]:
    if not isinstance(data, Mapping):
        raise StateError(f"{label}: gave a {type(data).__name__}, not a state dict.")
    data = data.get("state_dict", data)
    return {key: value for key, value in data.items() if isinstance(value, torch.Tensor)}


def _entries(state: Mapping[str, torch.Tensor], label: str) -> dict[str, Entry]:
    return {key: Entry(label, tuple(t.shape), t.dtype, t.detach) for key, t in state.items()}
