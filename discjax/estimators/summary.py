"""The reports of fitted estimators: `Summary` for reweighting, and text for a combining rule."""

import math
from dataclasses import dataclass
from textwrap import fill
from typing import Any

import numpy as np

from discjax.estimators.domain_classifier import LogisticDomainClassifier
from discjax.estimators.mixture_selection import CombiningRule, TargetFit

_LINE_LENGTH = 80
_REPORTED_COLUMN_COUNT = 3
_MAX_MIXTURE_AUC = 0.6  # Above it, the target is reported not to be a mixture of the sources.


@dataclass(frozen=True)
class Candidate:
    """One weighting that was evaluated.

    Attributes
    ----------
    kernel, scaling, min_effective_fraction, target_share
        Its values of the estimator's parameters. `kernel` is None for uniform weights.
    effective_size : float
        The effective sample size of the source's weights: ``sum(w)^2 / sum(w^2)``.
    discrepancy_before, discrepancy_after : float
        In this candidate's features; for uniform weights, in those of the first kernel and scaling.
    gain, standard_error : float
        The estimated fraction of the unweighted model's target error that these weights remove. NaN
        if there was only one candidate.
    """

    effective_size: float
    discrepancy_before: float
    discrepancy_after: float
    kernel: Any = None
    scaling: str | None = None
    min_effective_fraction: float | None = None
    target_share: float = 0.0
    gain: float = math.nan
    standard_error: float = math.nan

    @property
    def name(self) -> str:
        """A short label made of the candidate's parameters."""
        if self.kernel is None:
            parts = ["uniform"]
        else:
            fraction = self.min_effective_fraction
            parts = [
                self.kernel if isinstance(self.kernel, str) else type(self.kernel).__name__,
                self.scaling or "unscaled",
                "no floor" if fraction is None else f"floor {fraction:g}",
            ]
        if self.target_share:
            parts.append(f"target share {self.target_share:.2g}")
        return ", ".join(parts)


@dataclass(frozen=True, repr=False)
class Summary:
    """The diagnostics and candidates of a reweighted estimator. Its ``repr`` is a report.

    Attributes
    ----------
    chosen : Candidate
    reason : str
        Why `chosen` was selected.
    candidates : tuple of Candidate
        In the order of evaluation.
    num_source : int
        The number of source rows.
    overlap : float
        The fraction of target rows that the source covers. NaN if there are too few rows.
    auc : float
        The AUC of a classifier of source against target: 0.5 if they are indistinguishable.
    shifted_columns : dict
        The largest differences of target mean minus source mean, in standard deviations, by column.
    ignored_columns : tuple of str
        The columns that were not matched: they separate the domains but do not predict the label.
    scoring : str
        The loss or the scorer that the gains refer to.
    """

    chosen: Candidate
    reason: str
    candidates: tuple[Candidate, ...]
    num_source: int
    overlap: float
    auc: float
    shifted_columns: dict[str, float]
    ignored_columns: tuple[str, ...]
    scoring: str

    def __repr__(self) -> str:
        chosen, candidates = self.chosen, self.candidates
        shifts = (f"{name} ({shift:+.2f} sd)" for name, shift in self.shifted_columns.items())
        overlap = f"{self.overlap:.0%} of the target (domain AUC {self.auc:.2f})"
        fields = {
            "Chosen": chosen.name,
            "Why": self.reason,
            "Scored by": self.scoring,
            "Discrepancy": f"{chosen.discrepancy_before:.3g} -> {chosen.discrepancy_after:.3g}",
            "Effective size": f"{chosen.effective_size:.0f} of {self.num_source} rows",
            "Overlap": "" if math.isnan(self.overlap) else overlap,
            "Most shifted": ", ".join(shifts),
            "Not matched": ", ".join(self.ignored_columns),
        }
        report = "\n".join(
            fill(text, 96, initial_indent=f"{label:16}", subsequent_indent=" " * 16)
            for label, text in fields.items()
            if text
        )
        if len(candidates) == 1:
            return report
        columns = {
            "  Candidate": [("* " if each is chosen else "  ") + each.name for each in candidates],
            "Effective size": [f"{each.effective_size:.0f}" for each in candidates],
            "Estimated gain": [f"{x.gain:+7.1%} +- {x.standard_error:4.1%}" for x in candidates],
        }
        return f"{report}\n\n{_format_table(columns)}"


class SummaryText(str):
    """A string whose ``repr`` is its text, so that a prompt or a notebook displays its lines."""

    def __repr__(self) -> str:
        return str(self)


def summarize_rule(
    rule: CombiningRule | None, domain_names: list[Any], column_names: Any
) -> SummaryText:
    """Describe a combining rule. It is None for one domain; `column_names` may be None too."""
    if rule is None:
        return SummaryText(
            f"There is one domain, {domain_names[0]!r}, so its model makes every prediction."
        )
    validation = (
        f"{_describe_target(rule.target)} Their effective size is {rule.effective_size:.0f}."
    )
    paragraphs = [
        fill(_describe_selection(rule), _LINE_LENGTH),
        _format_domain_table(rule, domain_names),
        fill(_describe_separating_columns(rule, column_names), _LINE_LENGTH),
        fill(validation, _LINE_LENGTH),
        _format_candidate_table(rule),
    ]
    return SummaryText("\n\n".join(filter(None, paragraphs)))


def _describe_selection(rule: CombiningRule) -> str:
    chosen, fitted = rule.chosen, rule.candidates[0]
    if len(rule.candidates) == 1:
        reason = "as the parameter mixture specifies"
    elif chosen is fitted:
        reason = "since moving them toward uniform did not lower the held-out error"
    else:
        reason = f"since the {fitted.name} weights had a larger held-out error"
    text = f"Chose the {chosen.name} weights at temperature {chosen.temperature:g}, {reason}."
    return text + " The densities have no effect." * (chosen.temperature == np.inf)


def _describe_separating_columns(rule: CombiningRule, names: Any) -> str:
    classifier = rule.densities.estimators[0]
    if not isinstance(classifier, LogisticDomainClassifier):
        return ""
    columns = ", ".join(
        f"{f'x{index}' if names is None else names[index]} {classifier.separation_[index]:.0%}"
        for index in np.argsort(-classifier.separation_)[:_REPORTED_COLUMN_COUNT]
    )
    return f"The columns that most separate the domains, by fraction of variance: {columns}."


def _describe_target(target: TargetFit | None) -> str:
    if target is None:
        return "With no X_target, the candidates were scored on held-out rows, equally per domain."
    if np.isnan(target.auc):
        overlap = "The target has too few rows to compare it with that mixture."
    elif target.auc > _MAX_MIXTURE_AUC:
        overlap = (
            f"The target is not a mixture of the sources (AUC {target.auc:.2f}; 0.5 if it were), so"
            " expect less than the gains below."
        )
    else:
        overlap = f"The target is similar to that mixture (AUC {target.auc:.2f})."
    return (
        f"The renyi weights fit the target {target.gain:.3g} nats per row better than uniform ones."
        f" {overlap} The candidates were scored on held-out rows in approximately that mixture."
    )


def _format_domain_table(rule: CombiningRule, domain_names: list[Any]) -> str:
    scores, fitted = rule.scores, rule.candidates[0]
    columns = {
        "domain": _format_cells(domain_names, ""),
        "rows": _format_cells(scores.row_counts, "d"),
    }
    if fitted is not rule.chosen:
        columns[fitted.name] = _format_cells(fitted.mixture, ".3f")
    columns |= {
        "weight": _format_cells(rule.chosen.mixture, ".3f"),
        "recall": _format_cells(scores.recall, ".0%"),
        "own model": _format_cells(scores.own_model, ".5g"),
        "unweighted average": _format_cells(scores.unweighted_average, ".5g"),
        "combination": _format_cells(scores.combination, ".5g"),
    }
    note = f"The last three columns are the {rule.loss_name} on held-out rows."
    if rule.scoring_name:
        note += f" The candidates are scored by {rule.scoring_name}."
    return f"{_format_table(columns)}\n{fill(note, _LINE_LENGTH)}"


def _format_candidate_table(rule: CombiningRule) -> str:
    candidates = rule.candidates
    columns = {
        "candidate": [each.name + " *" * (each is rule.chosen) for each in candidates],
        "temperature": [f"{each.temperature:g}" for each in candidates],
        "gain over the unweighted average": [f"{each.gain:.1%}" for each in candidates],
        "standard error": [f"{each.standard_error:.1%}" for each in candidates],
    }
    return _format_table(columns)


def _format_cells(values: Any, format_spec: str) -> list[str]:
    return [format(value, format_spec) for value in values]


def _format_table(columns: dict[str, list[str]]) -> str:
    """Format cells under their headers, with the first column left-aligned and the others right."""
    aligned: list[list[str]] = []
    for header, cells in columns.items():
        width, align = max(map(len, [header, *cells])), str.rjust if aligned else str.ljust
        aligned.append([align(cell, width) for cell in [header, *cells]])
    return "\n".join(map("  ".join, zip(*aligned, strict=True)))
