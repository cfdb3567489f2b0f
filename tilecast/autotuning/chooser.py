"""Choosing a config for a new key: from the store, from the model, or by a search."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from tilecast.autotuning.call import Call, Kernel
from tilecast.autotuning.contest import Contest
from tilecast.autotuning.experience import Experience
from tilecast.autotuning.gemm_model import predicted_times
from tilecast.autotuning.journal import Journal, Tuning
from tilecast.autotuning.keys import ragged_edges
from tilecast.autotuning.options import Options
from tilecast.bench.builder import parallel_builds
from tilecast.bench.device_lock import DeviceLock
from tilecast.bench.scratch import NoScratchError
from tilecast.bench.torch_device import Device
from tilecast.hardware_models.errors import warn
from tilecast.hardware_models.paths import user_path
from tilecast.kernels.gemm import Gemm
from tilecast.predictor.likeness import Point, problem_distance
from tilecast.predictor.surrogate import Lesson
from tilecast.predictor.trial_plan import QUORUM, SMALL_SPACE, Effort, TrialPlan
from tilecast.settings import Settings
from tilecast.store.entries import Conditions
from tilecast.store.folder import Store

# If the first configs differ, or too few of them work, this many more are asked.
_MORE_WITNESSES = 8
_MOST_LESSONS = 64


class Question(NamedTuple):
    call: Call
    problem: Point
    # Those that are legal for this very call.
    configs: Mapping[Point, Any]
    # A digest of all that the decorator has.
    offered: str
    # Those of `configs` that the caller's own model keeps.
    shortlist: Callable[[], list[Point]]


class Choice(NamedTuple):
    config: Point
    # "measured", "stored", "bucket", "frozen" or "predicted".
    source: str
    tuning: Tuning | None = None


class Chooser:
    """For one kernel on one device. The caller keeps threads apart."""

    def __init__(self, kernel: Kernel, key: list[str], options: Options, device: Device) -> None:
        settings = Settings.from_environment()
        self._kernel, self._options, self._device = kernel, options, device
        self.mode = options.mode or settings.autotune
        self._lock = DeviceLock(settings.locks, device.id)
        folder = None if isinstance(options.store, bool) else options.store
        store = Store(None) if options.store is False else settings.open_store(folder)
        frozen = [user_path(path, "the frozen file") for path in settings.frozen]
        method, version = options.bench_name or device.method, f"{kernel.name}@{kernel.version}"
        # What passed a laxer check must not answer for a stricter one.
        method += "" if options.check is True else f"; check={options.check}"
        conditions = Conditions(
            device.product, device.compute_units, kernel.compiler, method, version
        )
        self.journal = Journal(store, frozen, kernel.name, conditions)
        self._experience = Experience(self.journal, set(key) - kernel.constants, options.buckets)
        # For each bucket: the model's order, and the pick that it was sure of.
        self._rankings: dict[Point, list[Point]] = {}
        self._sure: dict[Point, Point] = {}
        self._predictions: dict[tuple[Gemm, str], dict[Point, float]] = {}

    def choose(self, question: Question, may_launch: bool) -> Choice:
        if frozen := self._frozen(question):
            return frozen
        if may_launch and self.mode != "predict":
            try:
                return self._tune(question)
            except (NoScratchError, torch.OutOfMemoryError) as error:
                cause = error if isinstance(error, NoScratchError) else "memory ran out"
                warn(f"{self._kernel.name} is not tuned, since {cause}; using a predicted config")
        known = self._recall(question)
        if known and (known.source == "stored" or not self._is_suspect(question, known.config)):
            return known
        return Choice(self._predict(question), "predicted")

    def _frozen(self, question: Question) -> Choice | None:
        winners = (tuning.winner for tuning in self._experience.frozen(question.problem))
        return next((Choice(each, "frozen") for each in winners if each in question.configs), None)

    def _recall(self, question: Question) -> Choice | None:
        choices = [
            Choice(tuning.winner, "stored" if tuning.problem == question.problem else "bucket")
            for tuning in self._experience.measured(question.problem)
            if tuning.offered == question.offered and tuning.winner in question.configs
            if tuning.search == "full" or self.mode != "full"
        ]
        sure = self._sure.get(self._experience.bucket(question.problem))
        if sure and sure in question.configs:
            choices.append(Choice(sure, "predicted"))
        vouched = (c for c in choices if self._experience.vouches(question.problem, c.config))
        return next(itertools.chain(vouched, choices), None)

    def _tune(self, question: Question) -> Choice:
        known = self._recall(question)
        if not known and self.journal.catch_up():
            self._learn()
            known = self._recall(question)
        if known and self._holds(question, known.config):
            return known
        configs = question.shortlist()
        plan = self._plan(question, configs)
        may_skip = self.mode == "guided" and not known
        if may_skip and (sure := plan.sure_pick()) and self._holds(question, sure):
            self._sure[self._experience.bucket(question.problem)] = sure
            return Choice(sure, "predicted")
        with self._contest(question) as contest:
            tuning = self._search(question, configs, plan, contest)
        self.journal.add(tuning)
        self._learn()
        return Choice(tuning.winner, "measured", tuning)

    def _search(
        self, question: Question, configs: list[Point], plan: TrialPlan, contest: Contest
    ) -> Tuning:
        has_called_more = False
        batch = plan.include(configs) if self.mode == "full" else plan.next_batch()
        batch += plan.include(list(self._experience.hints(question.problem))[:2])
        if self._options.check:
            batch += plan.first_witnesses(batch)
        while batch:
            contest.enter(batch)
            if self._options.check and not (contest.is_unanimous or has_called_more):
                contest.enter(plan.witnesses(_MORE_WITNESSES))
                has_called_more = True
            contest.time()
            plan.record(
                dict.fromkeys(batch) | {c: a.time_us for c, a in contest.attempts().items()}
            )
            batch = plan.next_batch()
        if not contest.sound:
            # The caller's model may have kept only configs that fail.
            contest.enter([config for config in question.configs if config not in configs])
            contest.time()
        contest.settle()
        self._report(contest, question)
        attempts = contest.attempts()
        search = "full" if len(attempts) >= len(configs) else "guided"
        return Tuning(question.problem, attempts, search, question.offered, self._gemm(question))

    def _report(self, contest: Contest, question: Question) -> None:
        name, (outvoted, arguments) = self._kernel.name, contest.dispute
        if not contest.sound:
            error = contest.errors[0]
            error.add_note(f"no config of {name} worked, and this was the first failure")
            raise error
        if outvoted:
            warn(
                f"{name}: {len(outvoted)} of its configs disagree with {len(contest.sound)} others "
                f"on {arguments} and cannot win, such as {question.configs[outvoted[0]]}; if that "
                "is meant to depend on the config, name only the true outputs in check=[...]"
            )

    def _holds(self, question: Question, config: Point) -> bool:
        """Whether a config that was not timed on this problem gives the right answer on it."""
        problem, experience = question.problem, self._experience
        if not self._options.check or experience.vouches(problem, config):
            return True
        compiled = experience.compiled(problem)
        others = sorted(
            (each for each in question.configs if each != config),
            key=lambda each: (each not in compiled, len(ragged_edges(problem, each))),
        )
        with self._contest(question) as contest:
            contest.enter([config, *others[: QUORUM - 1]])
        if holds := contest.is_unanimous and config in contest.sound:
            for each in contest.sound:
                experience.note(problem, each, passed=True)
        return holds

    def _is_suspect(self, question: Question, config: Point) -> bool:
        problem, experience = question.problem, self._experience
        return experience.has_failed(problem, config) and not experience.vouches(problem, config)

    def _predict(self, question: Question) -> Point:
        bucket = self._experience.bucket(question.problem)
        if not any(config in question.configs for config in self._rankings.get(bucket, ())):
            self._rankings[bucket] = self._plan(question, question.shortlist()).ranking()
        hints = self._experience.hints(question.problem)
        order = itertools.chain(hints, self._rankings[bucket], question.configs)
        legal = (config for config in order if config in question.configs)
        trusted = (config for config in legal if not self._is_suspect(question, config))
        return next(itertools.chain(trusted, question.configs))

    def _plan(self, question: Question, configs: list[Point]) -> TrialPlan:
        problem, latest = question.problem, {each.problem: each for each in self.journal.current}
        nearest = sorted(latest.values(), key=lambda each: problem_distance(problem, each.problem))
        lessons = [
            Lesson(
                tuning.problem,
                {config: attempt.time_us for config, attempt in tuning.attempts.items()},
                self._lesson_prediction(question, tuning),
            )
            for tuning in nearest[:_MOST_LESSONS]
        ]
        predicted_us = self._predicted(question, self._gemm(question), configs)
        # The interpreter is slow, and its times are of no use.
        usual = None if self._device.is_real or self._options.do_bench else SMALL_SPACE
        effort = Effort(self._options.budget or usual, builders=parallel_builds())
        compiled = self._experience.compiled(problem)
        return TrialPlan(configs, problem, lessons, predicted_us, compiled, effort)

    def _lesson_prediction(self, question: Question, tuning: Tuning) -> dict[Point, float]:
        if not tuning.gemm:
            return {}
        if (key := (tuning.gemm, question.offered)) not in self._predictions:
            self._predictions[key] = self._predicted(question, tuning.gemm, list(question.configs))
        return self._predictions[key]

    def _predicted(
        self, question: Question, gemm: Gemm | None, configs: list[Point]
    ) -> dict[Point, float]:
        if not (gemm and (names := self._options.gemm)):
            return {}
        call = question.call
        calls = {c: call.kernel.completed(call.named(question.configs[c])) for c in configs}
        return predicted_times(names, self._device.hardware, gemm, calls)

    def _gemm(self, question: Question) -> Gemm | None:
        if not self._options.gemm:
            return None
        call, config = question.call, next(iter(question.configs.values()))
        return self._options.gemm.problem(
            call.arguments | call.kernel.completed(call.named(config))
        )

    def _contest(self, question: Question) -> Contest:
        return Contest(question.call, question.configs, self._options, self._device, self._lock)

    def _learn(self) -> None:
        self._experience.index()
        self._rankings.clear()
