"""One report for a run, however many processes it had."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import filterfalse
from pathlib import Path
from typing import Any

from memguard.records import (
    Breakdown,
    Death,
    Finding,
    Holder,
    Neighbour,
    Outcome,
    Peak,
    Sample,
    Status,
    Summary,
    Worker,
)
from memguard.reporting import text, wording
from memguard.reporting.log.codec import encode
from memguard.reporting.page.render import render_fragment, render_page
from memguard.reporting.verdict import DEATHS, of_fits, verdict

_GRAVEST_OUTCOME_FIRST = (
    Outcome.OUT_OF_MEMORY,
    Outcome.KILLED,
    Outcome.FAILED,
    Outcome.RUNNING,
    Outcome.STOPPED,
    Outcome.FINISHED,
    Outcome.RESTARTED,  # a later process has the last word
)


@dataclass(frozen=True, repr=False)
class Report:
    """What memguard has found in a run. Print it, or leave it last in a notebook cell.

    Attributes:
        findings: Confirmed and fixed findings, gravest first.
        notes: Suspected, bounded and settled ones.
        breakdown: Where memory is, by device: ``"cpu"``, and ``"cpu (rank 1)"`` for later ranks.
        samples: The counters over time, thinned in long runs.
        remarks: What could not be measured, where a checkpoint went, and the like.
        outcome: How the run stands; the gravest outcome of any rank.
        overhead_seconds: Time spent in memguard, on the rank that spent most.
        log_dir: The run's log folder, if one was written.
        holders: The variables that hold most, leak or no leak, largest first.
        peaks: The most memory in each phase, on each device of each rank, highest first.
        workers: The child processes of the first rank, largest first.
        neighbours: The other processes on the first rank's cards, largest first.
        death: Why the run ran out of memory, where, and what to change. None if it did not.
    """

    findings: list[Finding] = field(default_factory=list)
    notes: list[Finding] = field(default_factory=list)
    breakdown: dict[str, Breakdown] = field(default_factory=dict)
    samples: list[Sample] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    outcome: Outcome = Outcome.RUNNING
    overhead_seconds: float = 0.0
    log_dir: Path | None = None
    holders: list[Holder] = field(default_factory=list)
    peaks: list[Peak] = field(default_factory=list)
    workers: list[Worker] = field(default_factory=list)
    neighbours: list[Neighbour] = field(default_factory=list)
    death: Death | None = None
    _summaries: tuple[Summary, ...] = ()

    @classmethod
    def merge(
        cls,
        summaries: Iterable[Summary],
        samples: Iterable[Sample] = (),
        log_dir: Path | None = None,
    ) -> Report:
        """Join what several ranks, or several call sites, have concluded."""
        by_rank = tuple(_outlived(sorted(summaries, key=lambda summary: summary.rank)))
        findings = _merge_findings(by_rank)
        overhead: dict[int, float] = {}
        for summary in by_rank:
            overhead[summary.rank] = overhead.get(summary.rank, 0) + summary.overhead_seconds
        # That the program came to its end says less than how its fits did.
        telling = [s for s in by_rank if s.seconds is None or s.outcome != Outcome.FINISHED]
        outcomes, current = (s.outcome for s in telling or by_rank), _most_telling_walks(by_rank)
        return cls(
            findings=[finding for finding in findings if wording.is_leak(finding)],
            notes=[finding for finding in findings if not wording.is_leak(finding)],
            breakdown=_merge_breakdowns(current),
            samples=sorted(samples, key=lambda sample: sample.time),
            remarks=_merge_remarks(by_rank),
            outcome=min(outcomes, key=_GRAVEST_OUTCOME_FIRST.index, default=Outcome.RUNNING),
            overhead_seconds=max(overhead.values(), default=0.0),
            log_dir=log_dir,
            holders=_merge_holders(current),
            peaks=_merge_peaks(by_rank),
            workers=list(current[0].workers) if current else [],
            neighbours=list(current[0].neighbours) if current else [],
            death=_first_death(by_rank),
            _summaries=by_rank,
        )

    def to_dict(self) -> dict[str, Any]:
        """The attributes as plain dicts, lists, strings and numbers."""
        public = {name: value for name, value in vars(self).items() if name != "_summaries"}
        public["log_dir"] = self.log_dir and str(self.log_dir)
        return dict(json.loads(encode(public)))

    def to_html(self) -> str:
        """One page that works offline. Save it as UTF-8. Needs Jinja2 and plotly."""
        return render_page(self)

    def closing_outside_fits(self) -> str | None:
        """The launcher's last line, if there was no fit or the program grew beside them."""
        own = [summary for summary in self._summaries if summary.seconds is not None]
        fits = of_fits(self._summaries)
        has_news = any(s.gains or any(map(wording.is_leak, s.findings)) for s in own)
        if self.death or not own or (fits and not has_news):
            return None
        if any(map(wording.is_leak, self.findings)) or not has_news:
            return text.format_block(self._verdict())
        rows = [row for note in self.notes[:1] for row in wording.details(note)[:1]]
        return text.format_block(self._verdict(), rows + text.log_rows(self.log_dir))

    def __str__(self) -> str:
        facts = [
            *self._last_seen(),
            *text.breakdown_rows(self.breakdown),
            *text.largest_rows(self.holders),
            *text.worker_rows(self.workers),
            *text.neighbour_rows(self.neighbours),
            *text.peak_rows(self.peaks),
            *self._footnotes(),
        ]
        blocks = [text.format_block(self._verdict(), facts)]
        for finding in self._all_findings:
            blocks.append(text.format_finding(finding, distributed=self._is_distributed()))
        return "\n\n".join(blocks + ([text.format_death(self.death)] if self.death else []))

    def __repr__(self) -> str:
        return f"<memguard.Report: {self._verdict()}>"

    def _repr_mimebundle_(self, **_options: object) -> dict[str, str]:
        bundle = {"text/plain": str(self)}
        with suppress(ImportError):
            bundle["text/html"] = render_fragment(self)
        return bundle

    @property
    def _all_findings(self) -> list[Finding]:
        return [*self.findings, *self.notes]

    def _verdict(self) -> str:
        return verdict(self._all_findings, self.outcome, self._summaries)

    def _is_distributed(self) -> bool:
        return any(summary.rank for summary in self._summaries)

    def _last_seen(self) -> list[wording.Row]:
        dead = [s for s in self._summaries if s.outcome == self.outcome and s.outcome in DEATHS]
        dead = of_fits(dead) or dead  # the program around a fit dies with it
        return text.last_seen_rows(dead[-1], self.samples) if dead else []

    def _footnotes(self) -> list[wording.Row]:
        return [("note", remark) for remark in self.remarks] + text.log_rows(self.log_dir)


def _outlived(summaries: Sequence[Summary]) -> Iterator[Summary]:
    """However a process ended, it was only a restart if a later one has taken the run up.

    The epochs of one that resumed and saved no new point have been run again.
    """
    for summary in summaries:
        resumes = (each.resumed_at or 0 for each in summaries if each.rank == summary.rank)
        died_at = summary.death.time if summary.death else 0
        is_outlived = max(resumes) > max(summary.resumed_at or 0, summary.walked_at, died_at)
        if is_outlived and summary.outcome not in (Outcome.RESTARTED, Outcome.FINISHED):
            epochs = 0 if summary.resumed_at else summary.epochs
            summary = replace(summary, outcome=Outcome.RESTARTED, epochs=epochs, death=None)
        yield summary


def _merge_findings(summaries: Sequence[Summary]) -> list[Finding]:
    causes: dict[object, list[Finding]] = {}
    for summary in summaries:
        # What one process reports as two findings stays two, however alike they look.
        seen: Counter[object] = Counter()
        for finding in summary.findings:
            cause = finding.kind, finding.holder or finding.phase, wording.kind_of(finding.device)
            seen[cause] += 1
            # A forecast was for one process, and a restart has overtaken it.
            forecast = None if summary.outcome == Outcome.RESTARTED else finding.forecast
            own = replace(finding, rank=summary.rank, forecast=forecast)
            causes.setdefault((cause, seen[cause]), []).append(own)
    return sorted(map(_gravest, causes.values()), key=wording.gravity)


def _gravest(alike: Sequence[Finding]) -> Finding:
    """What one process of a rank only suspects, another may have watched to its end."""
    settled = [each for each in alike if each.status == Status.SETTLED]

    def is_answered(doubt: Finding) -> bool:
        return doubt.status == Status.SUSPECTED and any(
            each.rank == doubt.rank and each.retained_bytes >= doubt.retained_bytes
            for each in settled
        )

    gravest = min(filterfalse(is_answered, alike), key=wording.gravity)
    return replace(gravest, ranks=tuple(sorted({each.rank for each in alike})))


def _merge_remarks(summaries: Sequence[Summary]) -> list[str]:
    """A resumed process says all that is still true of those before it."""
    latest = {summary.rank: summary for summary in summaries if summary.resumed_at}
    current = [s for s in summaries if s.outcome != Outcome.RESTARTED or latest.get(s.rank, s) is s]
    return list(dict.fromkeys(remark for summary in current for remark in summary.remarks))


def _most_telling_walks(summaries: Sequence[Summary]) -> list[Summary]:
    """Each rank's latest. One outside the fits knows no model, so it yields in the end."""

    def worth(summary: Summary) -> tuple[bool, bool, float]:
        is_over = summary.seconds is not None and summary.outcome == Outcome.FINISHED
        return bool(summary.breakdown or summary.holders), not is_over, summary.walked_at

    best = {summary.rank: summary for summary in sorted(summaries, key=worth)}
    return [best[rank] for rank in sorted(best)]


def _first_death(summaries: Sequence[Summary]) -> Death | None:
    """Other ranks die of the first one's error. Of a kill, the last look says most."""
    found = [summary.death for summary in summaries if summary.death]
    certain = [death for death in found if death.is_certain]
    if certain:
        return min(certain, key=lambda death: death.time)
    return max(found, key=lambda death: (bool(death.holds), death.time), default=None)


def _merge_breakdowns(summaries: Sequence[Summary]) -> dict[str, Breakdown]:
    return {
        device if summary.rank == summaries[0].rank else f"{device} (rank {summary.rank})": parts
        for summary in summaries
        for device, parts in summary.breakdown.items()
    }


def _merge_holders(summaries: Sequence[Summary]) -> list[Holder]:
    """A variable that several ranks have is given as on the one with most."""
    every = (replace(holder, rank=each.rank) for each in summaries for holder in each.holders)
    merged: dict[object, Holder] = {}
    for holder in sorted(every, key=lambda holder: -holder.bytes):
        merged.setdefault((holder.path, wording.kind_of(holder.device)), holder)
    return list(merged.values())


def _merge_peaks(summaries: Sequence[Summary]) -> list[Peak]:
    every = (replace(peak, rank=summary.rank) for summary in summaries for peak in summary.peaks)
    merged: dict[object, Peak] = {}
    for peak in sorted(every, key=lambda peak: -peak.bytes):
        merged.setdefault((peak.rank, peak.device, peak.phase), peak)
    return list(merged.values())
