"""Searches for the fastest form of each site, within a time budget.

Each site's forms first race on its excerpt, which is quick and shows small differences. A form that
wins there may still lose in the whole model, where caches are shared and neighbours fuse. So the
whole model then tries the winners together, and the close runners-up one by one. A last race
against the default file decides whether any of it is kept.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from time import monotonic

import numpy as np
from tqdm import tqdm

from lowerdeck import LowerdeckError, UnsupportedError
from lowerdeck.backend import Site, WorkerCrashError
from lowerdeck_xnnpack.tuning.calls import Call
from lowerdeck_xnnpack.tuning.timer import LEAST_ROUNDS, Loaded, Timer, Times
from lowerdeck_xnnpack.tuning.variants import Forms, Variant, Variants
from lowerdeck_xnnpack.tuning.verdicts import Ratio, agree

_EXCERPT_SHARE = 0.6
"""The part of the budget that the excerpts may take."""
_SECONDS_PER_EXCERPT, _SECONDS_PER_TRIAL, _SECONDS_TO_CONFIRM = 0.03, 0.4, 1.5
_MOST_EXTRA_HEATS = 3
_CACHED_BYTES = 8 << 20
"""In a larger model, a layer finds its weights gone from the cache, so its excerpt should too."""
_RUNNERS_UP, _CLOSE = 2, 1.15
"""The whole model tries this many more forms of a site, if they were this close on the excerpt."""


@dataclass(frozen=True)
class Outcome:
    """The forms that a search settled on."""

    forms: Forms
    speed_up: float | None
    """The speed over that of the default file, or None if the default forms were kept."""
    is_complete: bool
    """Whether the budget sufficed for every trial."""


@dataclass(frozen=True)
class _Contender:
    variant: Variant
    file: Loaded

    @property
    def forms(self) -> dict[Site, str]:
        return {site: choice.form for site, choice in self.variant.choices.made.items()}


class Search:
    """One search, which ends by `deadline` on the clock `time.monotonic`."""

    def __init__(self, variants: Variants, default: Variant, timer: Timer, deadline: float) -> None:
        self._variants, self._timer, self._deadline = variants, timer, deadline
        self._is_complete = True
        self._ranked: dict[Site, list[str]] = {}
        self._calls = [
            call for call in default.calls if call.is_example or self._runs(default, call)
        ]
        began = monotonic()
        self._default = self._best = _Contender(default, timer.load(default.artifact, self._calls))
        self._load_seconds = monotonic() - began
        round_seconds = 2 * timer.race([self._default.file], 0, 0).sum()
        self._race_seconds = float((LEAST_ROUNDS + 1) * round_seconds)
        # A trial compiles, loads and races. The estimate grows to the longest trial so far.
        self._trial_seconds = default.seconds + self._load_seconds + self._race_seconds

    def run(self) -> Outcome:
        """Search, and return the default forms unless others are confirmed to be faster."""
        self._rank_new_sites()
        tried: set[tuple[Site, str]] = set()
        with tqdm(desc="Timing the model", leave=False, disable=None) as progress:
            while pending := [trial for trial in self._trials() if trial not in tried]:
                progress.total = len(tried) + len(pending)
                tried.add(pending[0])
                self._try(dict(pending[:1]), needs_win=True)
                # A new form may bring new sites with it.
                self._rank_new_sites()
                progress.update()
        return self._confirm()

    def _rank_new_sites(self) -> None:
        """Race the excerpts of the sites that have not raced yet, and try the winners together."""
        # The winners may bring further sites, as the layers of each stripe are.
        while sites := [site for site in self._sites() if site not in self._ranked]:
            until = monotonic() + _EXCERPT_SHARE * (self._spare_seconds() - self._trial_seconds)
            for site in tqdm(sites, "Timing layers", leave=False, disable=None):
                self._ranked[site] = self._rank(site, until) or _by_estimate(site)
            self._try({site: self._ranked[site][0] for site in sites}, needs_win=False)

    def _trials(self) -> list[tuple[Site, str]]:
        """Return the forms for the whole model to try: each site's best first, then its second."""
        trials = [(site, form) for site in self._sites() for form in self._ranked[site]]
        return sorted(trials, key=lambda trial: self._ranked[trial[0]].index(trial[1]))

    def _sites(self) -> list[Site]:
        """Return the sites of the best file so far, those with the most arithmetic first."""
        made, excerpts = self._best.variant.choices.made, self._variants.excerpts
        return sorted(made, key=lambda site: -excerpts[site].arithmetic * len(made[site].origins))

    def _runs(self, variant: Variant, call: Call) -> bool:
        """Return whether a call succeeds. One that was made up may break the model's assertions."""
        with _unless_refused():
            self._timer.unload(self._timer.load(variant.artifact, [call]))
            return True
        return False

    def _spare_seconds(self) -> float:
        """Return the time that is left, after setting aside that of the last race."""
        left = self._deadline - monotonic()
        racing = max(self._race_seconds, min(_SECONDS_TO_CONFIRM, left / 4))
        return left - 2 * self._load_seconds - racing

    def _rank(self, site: Site, until: float) -> list[str]:
        """Return a site's best few forms on its excerpt, or none if the excerpt cannot be timed."""
        files: dict[str, Loaded] = {}
        best: list[str] = []
        with _unless_refused():
            for form in _by_estimate(site):
                if monotonic() > until:
                    self._is_complete = False
                    break
                if not (variant := self._variants.of_excerpt(site, form)):
                    break
                files[form] = self._timer.load(variant.artifact, variant.calls)
            else:
                best = self._race_excerpts(files, until)
        self._timer.unload(*files.values())
        return best

    def _race(
        self,
        files: Sequence[Loaded],
        seconds: float,
        until: float,
        judge: Callable[[Times], Ratio | None],
        warm: bool = True,
    ) -> Times:
        """Race some files, and go on for a while if `judge` finds a lead that may yet be noise."""
        began = monotonic()
        times = self._timer.race(files, seconds, until - began, warm)
        seconds_per_heat = monotonic() - began
        for _ in range(_MOST_EXTRA_HEATS):
            ratio = judge(times)
            if not (ratio and ratio.is_undecided) or monotonic() + seconds_per_heat > until:
                break
            more = self._timer.race(files, seconds, until - monotonic(), warm)
            times = np.concatenate([times, more], axis=1)
        return times

    def _race_excerpts(self, files: dict[str, Loaded], until: float) -> list[str]:
        """Return the forms that are close to the best. The default leads, unless clearly beaten."""

        def over_default(times: Times) -> list[Ratio]:
            return [Ratio.of(each.sum(axis=1), times[0].sum(axis=1)) for each in times]

        def leader(times: Times) -> Ratio:
            return min(over_default(times), key=lambda ratio: ratio.median)

        seconds = _SECONDS_PER_EXCERPT * len(files)
        warm = self._default.variant.artifact.size <= _CACHED_BYTES
        times = self._race([*files.values()], seconds, until, leader, warm)
        ratios = dict(zip(files, over_default(times), strict=True))
        order = sorted(ratios, key=lambda form: ratios[form].median)
        close = [form for form in order if ratios[form].median <= _CLOSE * ratios[order[0]].median]
        first = order[0] if ratios[order[0]].is_faster else next(iter(files))
        return list(dict.fromkeys([first, *close]))[: 1 + _RUNNERS_UP]

    def _try(self, changes: Forms, needs_win: bool) -> None:
        """Change some forms of the best file so far, unless that loses, or fails a needed win."""
        best, began = self._best, monotonic()
        if all(best.forms.get(site, form) == form for site, form in changes.items()):
            return
        if self._spare_seconds() < self._trial_seconds:
            self._is_complete = False
            return
        try:
            variant = self._variants.of_model({**best.forms, **changes})
        except UnsupportedError:
            return
        loser = new = _Contender(variant, self._timer.load(variant.artifact, self._calls))
        self._trial_seconds = max(self._trial_seconds, monotonic() - began + self._race_seconds)
        if agree(new.file.outputs, self._default.file.outputs):
            until = monotonic() + self._spare_seconds()
            times = self._race([new.file, best.file], _SECONDS_PER_TRIAL, until, self._compare)
            if (ratio := self._compare(times)) and (ratio.is_faster or not needs_win):
                self._best, loser = new, best
        if loser is not self._default:
            self._timer.unload(loser.file)

    def _compare(self, times: Times) -> Ratio | None:
        """Return the first file's time over the second's, or None if any call is slower in it."""
        new, old = times
        if any(Ratio.of(*pair).is_slower for pair in zip(new.T, old.T, strict=True)):
            return None
        examples = np.array([call.is_example for call in self._calls])
        return Ratio.of(new[:, examples].sum(axis=1), old[:, examples].sum(axis=1))

    def _confirm(self) -> Outcome:
        """Race the best file against the default, both loaded anew so that no luck carries over."""
        best, default = self._best, self._default
        if best.forms != default.forms:
            self._timer.unload(best.file, default.file)
            files = [self._timer.load(x.variant.artifact, self._calls) for x in (best, default)]
            times = self._race(files, _SECONDS_TO_CONFIRM, self._deadline, self._compare)
            if (ratio := self._compare(times)) and ratio.is_faster:
                return Outcome(best.forms, 1 / ratio.median, self._is_complete)
        return Outcome({}, None, self._is_complete)


def _by_estimate(site: Site) -> list[str]:
    """Return a site's forms, from the default to the one that is estimated to be slowest."""
    return sorted(
        site.forms, key=lambda form: -math.inf if form == site.default else site.costs[form]
    )


@contextlib.contextmanager
def _unless_refused() -> Iterator[None]:
    """Leave a block if the compiler or the runtime refuses something. A crash stays an error."""
    try:
        yield
    except WorkerCrashError:
        raise
    except LowerdeckError:
        pass
