"""Binds arrays to a TFLite graph and runs its signatures with LiteRT, without TensorFlow."""

import contextlib
import dataclasses
import functools
import queue
import struct
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from tfkge.serving.program import convert_inputs
from tfkge.utils.quiet import suppress_native_output

_ALIGNMENT = 64
_MAX_FLATBUFFER_BYTES = 2**31 - 2**24
_WARM_UP_LOCK = threading.Lock()


@dataclasses.dataclass(frozen=True)
class Template:
    """A TFLite graph without its weights.

    `serialize` appends arrays to the flatbuffer and points its tensors at them. So a run stores
    its weights only once, and an export can take new entities.

    Attributes:
        slots: for each array, its `dtype` and `row_shape`, and the flatbuffer's byte offsets of
            its `lengths` and of its buffer's `data`, `data_field`, `offset` and `size`.
    """

    flatbuffer: bytes
    slots: Mapping[str, Mapping[str, Any]]

    def serialize(self, arrays: Mapping[str, np.ndarray]) -> list[bytes | memoryview]:
        """Returns the chunks of a complete model with `arrays`, in order."""
        graph, end = bytearray(self.flatbuffer), len(self.flatbuffer)
        chunks: list[bytes | memoryview] = []
        is_inline = end + sum(arrays[name].nbytes for name in self.slots) < _MAX_FLATBUFFER_BYTES
        for name, slot in self.slots.items():
            array = np.ascontiguousarray(arrays[name])
            if (array.dtype.name, [*array.shape[1:]]) != (slot["dtype"], slot["row_shape"]):
                raise ValueError(f"the dtype or shape of {name} does not match the graph")
            start = end + 4 + -(end + 4) % _ALIGNMENT
            for position in slot["lengths"]:
                struct.pack_into("<i", graph, position, len(array))
            if is_inline:  # as a vector of the flatbuffer, which every runtime reads
                struct.pack_into("<I", graph, slot["data"], start - 4 - slot["data"])
            else:
                struct.pack_into("<H", graph, slot["data_field"], 0)
            struct.pack_into("<Q", graph, slot["offset"], 0 if is_inline else start)
            struct.pack_into("<Q", graph, slot["size"], 0 if is_inline else array.nbytes)
            length = struct.pack("<I", array.nbytes if is_inline else 0)
            chunks += [bytes(start - 4 - end) + length, array.reshape(-1).view(np.uint8).data]
            end = start + array.nbytes
        return [bytes(graph), *chunks]

    def load_partially(self, arrays: Mapping[str, np.ndarray]) -> Interpreter:
        """Loads a model for one call of a signature that reads only `arrays`.

        Every other array is one row of zeros. Without a delegate, only that signature is prepared.
        """
        zeros = {name: np.zeros([1, *x["row_shape"]], x["dtype"]) for name, x in self.slots.items()}
        return Interpreter(
            model_content=b"".join(self.serialize(zeros | dict(arrays))),
            num_threads=1,
            experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
        )

    def view_arrays(self, model: bytes) -> dict[str, np.ndarray]:
        """Returns read-only views of the arrays in a serialized `model`."""
        arrays = {}
        for name, slot in self.slots.items():
            (rows,) = struct.unpack_from("<i", model, slot["lengths"][0])
            (start,) = struct.unpack_from("<Q", model, slot["offset"])
            start = start or slot["data"] + 4 + struct.unpack_from("<I", model, slot["data"])[0]
            arrays[name] = np.ndarray([rows, *slot["row_shape"]], slot["dtype"], model, start)
        return arrays


class LiteProgram:
    """A `Program` on LiteRT. Concurrent calls each take an interpreter from a pool.

    Args:
        model: the content of a `.tflite` file. A path would not do: each new interpreter would
            read whatever file is there by then.
        template: what `model` was serialized from, or None for format version 1.
    """

    def __init__(self, model: bytes, template: Template | None) -> None:
        self._model, self._template = model, template
        self.arrays = template.view_arrays(model) if template else {}
        self._idle_interpreters: queue.LifoQueue = queue.LifoQueue()
        with self._acquire_interpreter() as (interpreter, _):
            self.signatures = list(interpreter.get_signature_list())

    @classmethod
    def bind(cls, template: Template, arrays: Mapping[str, np.ndarray]) -> "LiteProgram":
        return cls(b"".join(template.serialize(arrays)), template)

    def call(self, signature: str, **inputs: Any) -> dict[str, np.ndarray]:
        with self._acquire_interpreter() as (_, get_runner):
            return get_runner(signature)(**convert_inputs(inputs))

    def with_arrays(self, changed: Mapping[str, np.ndarray]) -> "LiteProgram":
        assert self._template
        return self.bind(self._template, self.arrays | dict(changed))

    @contextlib.contextmanager
    def _acquire_interpreter(self) -> Iterator[tuple[Interpreter, Any]]:
        try:
            interpreter, get_runner = self._idle_interpreters.get_nowait()
        except queue.Empty:
            interpreter = Interpreter(model_content=self._model, num_threads=1)
            get_runner = functools.cache(interpreter.get_signature_runner)
            with _WARM_UP_LOCK, suppress_native_output():  # LiteRT logs its CPU delegate
                get_runner("vectors")(entities=np.zeros(1, np.int32))
        try:
            yield interpreter, get_runner
        finally:
            self._idle_interpreters.put((interpreter, get_runner))
