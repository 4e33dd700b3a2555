"""Blind querying: this module receives a design, and can't reach a key or an assignment."""

import logging
import random
from collections import Counter
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import numpy as np

from hf_dwm.schemes.base import Design
from hf_dwm.scoring.scorers import SCORERS
from hf_dwm.scoring.transcript import MAX_FAILURE_FRACTION, QueryTable, Transcript
from hf_dwm.suspects.base import Suspect
from hf_dwm.suspects.outputs import Failure, Reply
from hf_dwm.utils.display import escape_control_characters
from hf_dwm.utils.progress import show_progress
from hf_dwm.verification.journal import Journal, Output

logger = logging.getLogger(__name__)

MIN_RECHECK_QUERY_COUNT = 32
MAX_RECHECK_QUERY_COUNT = 96
RECHECK_TOLERANCE = 0.05


class QuerySession:
    """The outputs of one suspect. No query is sent twice, except to check a journal."""

    def __init__(
        self, suspect: Suspect, design: Design[Any, Any], journal: Journal | None = None
    ) -> None:
        self.suspect, self.design, self.journal = suspect, design, journal
        self.resumed_count = 0  # The outputs that were taken from the journal.
        self._outputs: dict[int, Output] = {}
        self._failures: Counter[str] = Counter()
        if journal:
            self._resume_journal(journal)

    def run_stage(self, is_interim: bool = False) -> Transcript:
        """Send the missing queries of the interim or the final analysis."""
        queries = self.design.queries
        indices = queries.get_stage_indices(is_interim)
        self._send_queries([index for index in indices if index not in self._outputs], len(indices))
        stage_outputs = {index: self._outputs.get(index) for index in indices}
        output_type = getattr(self.suspect, "output_type", "classes")
        replies = SCORERS[output_type].score_outputs(
            list(map(stage_outputs.get, range(len(queries)))), queries, self.design.classes
        )
        reason = None
        if self._failures:
            reason = escape_control_characters(self._failures.most_common(1)[0][0])
        elif any(replies[index] is None for index in indices):
            reason = "embeddings need one length, and probe images of at least two known classes"
        return Transcript(
            tuple(replies), reason, len(queries) - len(indices), output_type == "embedding"
        )

    def _send_queries(self, indices: Sequence[int], stage_size: int) -> None:
        name = escape_control_characters(self.suspect.identity.name)
        logger.info("Sending %d queries to %s.", len(indices), name)
        failures = self._failures = Counter()
        # Above this many failures the result is inconclusive, so no more queries are sent.
        limit = MAX_FAILURE_FRACTION * stage_size
        images = self.design.render_queries(takewhile(lambda _: failures.total() <= limit, indices))
        answers = self.suspect.answer_queries(images)
        for index, output in show_progress(answers, "Querying", len(indices), "query"):
            if isinstance(output, Failure):
                failures[output.reason] += 1
                continue
            self._outputs[index] = output
            if self.journal:
                self.journal.append_output(index, output)

    def _resume_journal(self, journal: Journal) -> None:
        """Reuse the journal only if the suspect still gives a random sample of its outputs."""
        stored = journal.read_outputs(len(self.design.queries))
        if not stored:
            return
        sample = _sample_recheck_indices(list(stored), self.design.queries)
        answers = dict(self.suspect.answer_queries(self.design.render_queries(sample)))
        new_outputs = {
            index: item for index, item in answers.items() if not isinstance(item, Failure)
        }
        if any(not _outputs_agree(stored[index], output) for index, output in new_outputs.items()):
            logger.warning("The suspect's answers have changed, so %s is discarded.", journal.path)
            journal.delete_file()
        elif len(new_outputs) >= 0.9 * len(answers):
            logger.warning("Resuming with the %d answers in %s.", len(stored), journal.path)
            self._outputs, self.resumed_count = stored, len(stored) - len(new_outputs)
        self._outputs |= new_outputs


def _sample_recheck_indices(indices: list[int], queries: QueryTable) -> list[int]:
    """Cover every perturbation, since a marked model may differ from its parent on only a few."""
    counts: Counter[int] = Counter()
    priorities = {}
    for index in random.SystemRandom().sample(indices, len(indices)):
        counts[perturbation := int(queries.perturbation_indices[index])] += 1
        # Two accurate models agree on reference images, so those come last.
        priorities[index] = (bool(queries.is_reference[index]), counts[perturbation])
    sample_size = min(max(len(counts), MIN_RECHECK_QUERY_COUNT), MAX_RECHECK_QUERY_COUNT)
    return sorted(priorities, key=priorities.__getitem__)[:sample_size]


def _outputs_agree(stored: Output, resent: Output) -> bool:
    if isinstance(stored, Reply) and isinstance(resent, Reply):
        if stored.labels[0] != resent.labels[0]:
            return False
        old, new = (np.array((reply.scores or ())[:1]) for reply in (stored, resent))
    elif not isinstance(stored, Reply) and not isinstance(resent, Reply):
        old, new = stored.values, resent.values
    else:
        return False
    return old.shape == new.shape and bool(
        np.linalg.norm(old - new) <= RECHECK_TOLERANCE * max(np.linalg.norm(old), 1)
    )
