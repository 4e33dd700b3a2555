"""The two dataset trigger schemes, which differ only in how their pool is made."""

import pkgutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from hf_dwm.data.rows import Row, Split
from hf_dwm.schemes.backdoor.config import ClassAlignedConfig, NeutralConfig
from hf_dwm.schemes.backdoor.editor import CarrierEditor
from hf_dwm.schemes.backdoor.state import Carriers
from hf_dwm.schemes.backdoor.tracing import compute_trigger_correlations, find_carrier_matches
from hf_dwm.schemes.base import KeySource, RowEditor, Scheme, TraceResponses
from hf_dwm.schemes.trigger_test.design import Marks, TriggerDesign, compute_decoy_p_value
from hf_dwm.serialization.container import Payload
from hf_dwm.serialization.records import Record


@dataclass
class BackdoorScheme(Scheme[TriggerDesign, Carriers, Marks]):
    name: str
    config_class: type[Record]
    generator_name: str  # Of a `TriggerGenerator`, which imports torch.

    def create_design(self, source: KeySource, config: Any) -> tuple[TriggerDesign, Carriers]:
        from hf_dwm.schemes.backdoor.creation import PoolBuilder

        generate_triggers = pkgutil.resolve_name(self.generator_name)
        pool, carriers = PoolBuilder(source, config).build_pool(generate_triggers)
        return TriggerDesign(pool, self.artifact, self.name), carriers

    def load_design(self, payload: Payload) -> TriggerDesign:
        return TriggerDesign.from_payload(payload)

    def load_state(self, payload: Payload) -> Carriers:
        return Carriers.from_payload(payload)

    def describe_plan(self, design: TriggerDesign, state: Carriers) -> Mapping[str, int | float]:
        return {"carriers": state.rows_per_mark * design.pool.plan.mark_count}

    def create_row_editor(
        self,
        design: TriggerDesign,
        state: Carriers,
        assignment: Marks,
        new_rows: Split | None = None,
    ) -> RowEditor:
        new_carriers = None
        if new_rows is not None:
            from hf_dwm.schemes.backdoor.new_rows import select_new_carriers  # It imports torch.

            new_carriers = select_new_carriers(new_rows, design.pool, state)
        return CarrierEditor(design.pool, state, assignment, new_carriers)

    def trace_rows(
        self, design: TriggerDesign, state: Carriers, rows: Iterable[Row]
    ) -> TraceResponses[Marks]:
        matches = find_carrier_matches((row.data for row in rows), state)
        matrix, columns = compute_trigger_correlations(design.pool, state, matches)

        def compute_p_value(marks: Marks) -> float:
            indices = [
                (mark.trigger, columns.index((mark.label, mark.index_in_class))) for mark in marks
            ]
            return compute_decoy_p_value(matrix, indices, "rank-product-1")

        return TraceResponses(len(matches), compute_p_value)


NEUTRAL = BackdoorScheme("neutral", NeutralConfig, f"{__package__}.neutral:generate_triggers")
CLASS_ALIGNED = BackdoorScheme(
    "class-aligned", ClassAlignedConfig, f"{__package__}.class_aligned:generate_triggers"
)
