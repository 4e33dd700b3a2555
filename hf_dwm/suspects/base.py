"""The suspect protocol, and its implementation for functions."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import batched
from typing import Any, Protocol, runtime_checkable

from PIL import Image
from pydantic import Field

from hf_dwm.errors import reraise_as_input_error
from hf_dwm.serialization.records import Record
from hf_dwm.suspects.outputs import Output, OutputParser, OutputType

Query = tuple[int, Image.Image]
Answer = tuple[int, Output]


class SuspectIdentity(Record):
    """What a report records about a suspect.

    Attributes:
        kind: The kind of adapter, such as "Hub model".
        name: The Hub id, file name, URL or function name.
        revision: The Hub commit.
        weights_sha256: The digest of the weight files.
        preprocessing: The preprocessing that hf_dwm selected, if the suspect defines none.
    """

    kind: str
    name: str
    revision: str | None = None
    weights_sha256: str | None = None
    # Omitted when None, because the hashes of stored reports cover the dump.
    preprocessing: str | None = Field(default=None, exclude_if=lambda value: value is None)


@runtime_checkable
class Suspect(Protocol):
    """A model that can be queried. `verify` accepts any object with these four members."""

    @property
    def identity(self) -> SuspectIdentity:
        """What the report records about the suspect."""

    @property
    def journal_name(self) -> str | None:
        """Identifies the suspect when a run is resumed. If None, answers are not journaled."""

    @property
    def output_type(self) -> OutputType:
        """Whether answers hold a `Reply` ("classes") or an `Embedding` ("embedding")."""

    def answer_queries(self, queries: Iterable[Query]) -> Iterator[Answer]:
        """Yield (index, output) for each (index, image), in any order, as soon as it is known."""


@dataclass(frozen=True)
class FunctionSuspect:
    """Adapts a function from a list of PIL images to one output for each."""

    function: Callable[[list[Image.Image]], Any]
    identity: SuspectIdentity
    class_names: Sequence[str] | None = None
    journal_name: str | None = None
    batch_size: int = 32
    output_type: OutputType = "classes"

    @cached_property
    def _parser(self) -> OutputParser:
        return OutputParser(self.output_type, self.class_names)

    def answer_queries(self, queries: Iterable[Query]) -> Iterator[Answer]:
        """Call the function on batches of `batch_size` images.

        Raises:
            InputError: The function raised an exception.
        """
        for batch in batched(queries, self.batch_size, strict=False):
            indices, images = zip(*batch, strict=True)
            with reraise_as_input_error(
                f"The suspect {self.identity.name} failed on a batch of images",
                "A function must take a list of PIL images; a model may need `processor=`.",
            ):
                outputs = self._parser.parse_batch(self.function(list(images)), len(images))
            yield from zip(indices, outputs, strict=True)
