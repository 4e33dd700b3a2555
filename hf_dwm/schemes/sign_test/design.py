"""The sign test behind the `Design` interface, for one source of evidence or several."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from hf_dwm.data.images import Pixels
from hf_dwm.schemes.base import Design, ResultDetails, TestDescription
from hf_dwm.scoring.transcript import QueryTable, Transcript
from hf_dwm.serialization.container import Payload
from hf_dwm.serialization.records import require_condition
from hf_dwm.statistics.keyed_stream import KeyedStream
from hf_dwm.statistics.sign_flip import (
    MAX_SIGN_COUNT,
    Signs,
    SignTest,
    Weights,
    compute_min_sign_p_value,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from hf_dwm.schemes.sign_test.images import QueryImages

SignAssignment = dict[str, Signs]  # By the name of the part.

SUM_TEST = "sum"
INTERIM_QUERY_COUNT = 300


class SignPart(ABC):
    """One source of evidence: some queries, and a weight for each of its secret signs."""

    images: QueryImages

    @property
    @abstractmethod
    def classes(self) -> tuple[str, ...]: ...

    @property
    @abstractmethod
    def sign_count(self) -> int: ...

    @property
    @abstractmethod
    def queries(self) -> QueryTable: ...

    @abstractmethod
    def to_payload(self) -> Payload: ...

    @abstractmethod
    def render_query(self, index: int) -> Pixels: ...

    @abstractmethod
    def measure_weights(self, transcript: Transcript) -> tuple[Weights, float]:
        """Return weights that are positive where the replies favor the sign 1, and the coverage."""


@dataclass(frozen=True)
class SignResponses:
    """A test for each part and, if there are several, for their sum at equal norms."""

    tests: dict[str, SignTest]
    coverage: float

    @classmethod
    def from_weights(cls, weights: Mapping[str, Weights], coverage: float) -> SignResponses:
        tests = {name: SignTest.from_weights(values) for name, values in weights.items()}
        if len(tests) > 1:
            levels = [test.levels for test in tests.values()]
            unit_vectors = [values / np.sqrt(max(values @ values, 1)) for values in levels]
            tests[SUM_TEST] = SignTest.from_weights(np.concatenate(unit_vectors))
        return cls(tests, coverage)

    def compute_p_value(self, assignment: SignAssignment) -> float:
        """Return the smallest p, times the number of tests."""
        p_values = [test.compute_p_value(signs) for _, test, signs in self.pair_signs(assignment)]
        return min(1.0, len(p_values) * min(p_values))

    def pair_signs(self, assignment: SignAssignment) -> list[tuple[str, SignTest, Signs]]:
        signs = assignment | {SUM_TEST: np.concatenate(list(assignment.values()))}
        return [(name, test, signs[name]) for name, test in self.tests.items()]


@dataclass(frozen=True, eq=False, repr=False)
class SignDesign(Design[SignAssignment, SignResponses]):
    parts: dict[str, SignPart]

    def __post_init__(self) -> None:
        classes = {part.classes for part in self.parts.values()}
        require_condition(len(classes) == 1, "the same classes in all parts")
        require_condition(0 < self.sign_count <= MAX_SIGN_COUNT, f"1 to {MAX_SIGN_COUNT} signs")

    @property
    def classes(self) -> tuple[str, ...]:
        return next(iter(self.parts.values())).classes

    @property
    def sign_count(self) -> int:
        return sum(part.sign_count for part in self.parts.values())

    @cached_property
    def queries(self) -> QueryTable:
        """The parts' queries in order. Only the first part enters the interim analysis."""
        first, *others = (part.queries for part in self.parts.values())
        tables = [first, *(replace(item, is_interim=np.zeros(len(item), bool)) for item in others)]
        return QueryTable(
            *(
                np.concatenate([getattr(table, field.name) for table in tables])
                for field in fields(QueryTable)
            )
        )

    @property
    def min_p_value(self) -> float:
        test_count = len(self.parts) + (len(self.parts) > 1)
        return test_count * compute_min_sign_p_value(self.sign_count)

    def to_payload(self) -> Payload:
        return Payload.from_parts({name: part.to_payload() for name, part in self.parts.items()})

    def describe_test(self) -> TestDescription:
        return TestDescription("sign", self.sign_count)

    def render_queries(self, indices: Iterable[int]) -> Iterator[tuple[int, Image.Image]]:
        for index in indices:
            name, rows = next(item for item in self._query_ranges.items() if index in item[1])
            part = self.parts[name]
            pixels = part.render_query(index - rows.start)
            yield index, Image.fromarray(pixels[..., 0] if part.images.is_gray else pixels)

    def measure_responses(self, transcript: Transcript) -> SignResponses:
        weights, coverages = {}, []
        for name, rows in self._query_ranges.items():
            replies = transcript.replies[rows.start : rows.stop]
            weights[name], coverage = self.parts[name].measure_weights(Transcript(replies))
            if any(replies):
                coverages.append(coverage)
        return SignResponses.from_weights(weights, min(coverages, default=0.0))

    def draw_assignment(self, stream: KeyedStream) -> SignAssignment:
        return {
            name: stream.draw_signs(f"signs of {name}", part.sign_count)
            for name, part in self.parts.items()
        }

    def compute_p_value(self, responses: SignResponses, assignment: SignAssignment) -> float:
        return responses.compute_p_value(assignment)

    def describe_result(
        self, responses: SignResponses, assignment: SignAssignment, transcript: Transcript
    ) -> ResultDetails:
        tests = responses.pair_signs(assignment)
        rows = [
            (
                name,
                str(len(signs)),
                f"{test.compute_agreement(signs):.0%}",
                f"{test.compute_p_value(signs):.2g}",
            )
            for name, test, signs in tests
        ]
        _, last_test, all_signs = tests[-1]
        agreement = last_test.compute_agreement(all_signs)
        return ResultDetails(
            success_rate=agreement,
            decoy_rate=1 - agreement,
            description="Responses in favor of the released and of the opposite versions",
            columns=("Evidence", "Secret signs", "In favor of the release", "Uncorrected p"),
            rows=rows,
            draw_plot=partial(_plot_weights, tests[: len(self.parts)]),
        )

    @cached_property
    def _query_ranges(self) -> dict[str, range]:
        ranges, start = {}, 0
        for name, part in self.parts.items():
            ranges[name] = range(start, start := start + len(part.queries))
        return ranges


def _plot_weights(tests: Sequence[tuple[str, SignTest, Signs]], axes: Axes) -> None:
    for (name, test, signs), color in zip(tests, ("#c2410c", "#1d4ed8"), strict=False):
        levels = test.levels[order := np.argsort(-np.abs(test.levels), kind="stable")]
        sums = np.cumsum(levels * signs[order]) / np.sqrt(max(levels @ levels, 1))
        axes.plot(np.linspace(0, 100, len(sums) + 1), np.r_[0, sums], color=color, label=name)
    axes.axhspan(-3, 3, color="#8a94a0", alpha=0.25, linewidth=0, label="range of chance")
    axes.set(xlabel="Secret signs, % from the largest response", ylabel="Cumulative standard score")
