"""Ensembles of small MLPs as plain arrays, and the stored format of models made of them."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilecast.hardware_models.errors import warn
from tilecast.hardware_models.hardware import Hardware
from tilecast.kernels.candidate import Candidate
from tilecast.predictor.model import Arrays, Header, Model, require, text_array
from tilecast.predictor.provenance import Provenance

# An array. numpy's own annotations lose track of it in most arithmetic.
Floats = NDArray[Any] | Any

# A network's correction applies in full up to NEAR octaves outside its training range, and fades to
# nothing at FAR. An octave is a factor of two.
NEAR, FAR = 1.0, 4.0


class Uncertainty(NamedTuple):
    """The variance of ln(measured / predicted), linear in the variance among the members."""

    least_variance: float = 0.0
    variance_per_spread: float = 0.0
    # The share of the standard deviation that differs among one problem's candidates. The rest
    # moves them all alike, and so cannot change their order.
    order_share: float = 1.0

    def deviation(self, spread: Floats) -> Floats:
        """The standard deviation, given the variance among the members' predictions."""
        return np.sqrt(self.least_variance + self.variance_per_spread * spread)

    def widened(self, variance: float) -> Uncertainty:
        return self._replace(least_variance=self.least_variance + variance)


class Network(NamedTuple):
    """An ensemble of ReLU MLPs of one shape, whose first outputs are averaged.

    One MLP can stand for an ensemble. Its second output is then the members' standard deviation.
    """

    # For each layer: (members, inputs, outputs) and (members, outputs).
    weights: tuple[Floats, ...]
    biases: tuple[Floats, ...]
    # Each feature's training range. Inputs are clipped to it.
    low: Floats
    high: Floats
    # The fingerprints of the problems that it was trained on.
    problems: NDArray[np.int64]
    uncertainty: Uncertainty = Uncertainty()
    # Which problems it is for, or what it predicts.
    kind: str = ""

    @property
    def members(self) -> int:
        return len(self.weights[0])

    @property
    def widths(self) -> tuple[int, ...]:
        return (self.weights[0].shape[1], *(layer.shape[2] for layer in self.weights))

    def predict(self, features: Floats) -> tuple[Floats, Floats]:
        """For each row, the mean of the members' outputs and their variance, called the spread."""
        inputs, outputs = np.clip(features, self.low, self.high), []
        for member in range(self.members):
            values = inputs @ self.weights[0][member] + self.biases[0][member]
            for weights, biases in zip(self.weights[1:], self.biases[1:], strict=True):
                values = np.maximum(values, 0) @ weights[member] + biases[member]
            outputs.append(values[:, 0])
        spread = np.var(outputs, axis=0) + np.square(values[:, 1:]).sum(axis=1)
        return np.mean(outputs, axis=0), spread

    def distance(self, features: Floats, reach: Floats) -> Floats:
        """How far each row lies outside the training range. `reach` is in octaves per unit."""
        outside = np.abs(features - np.clip(features, self.low, self.high))
        return (outside * reach).max(axis=-1)

    def with_idle_inputs(self, count: int) -> Network:
        """The same network with `count` more inputs, which have no weight."""
        first = np.pad(self.weights[0], ((0, 0), (0, count), (0, 0)))
        low, high = (np.pad(each, (0, count)) for each in (self.low, self.high))
        return self._replace(weights=(first, *self.weights[1:]), low=low, high=high)

    def scaled(self, factor: float, about: float = 0.0) -> Network:
        """The same network with its outputs `factor` times as far from `about`."""
        shift = np.float32((1 - factor) * about) * (np.arange(self.widths[-1]) == 0)
        return self._replace(
            weights=(*self.weights[:-1], self.weights[-1] * np.float32(factor)),
            biases=(*self.biases[:-1], self.biases[-1] * np.float32(factor) + shift),
        )


def trust_at(distance: Floats) -> Floats:
    """The share of a correction to apply, this many octaves outside the training range."""
    return np.clip((np.float32(FAR) - distance) / np.float32(FAR - NEAR), 0, 1)


# Far beyond any fitted value, and small enough that no sum overflows.
_LARGEST_NUMBER = 1e9


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class NetworkModel(Model):
    """A model that is made of small networks, fitted to measured times."""

    format = "tilecast-model"
    format_version = 2

    networks: tuple[Network, ...] = ()
    # The candidates that were timed in training, as the JSON text from `listed`. It is parsed on
    # first use, as lookups seldom need it.
    timed: str = "{}"

    @property
    def weights(self) -> Sequence[Any]:
        return [array for each in self.networks for array in (*each.weights, *each.biases)]

    @cached_property
    def trained_on(self) -> frozenset[int]:
        """The fingerprints of the problems that its networks were fitted to."""
        return frozenset(each for network in self.networks for each in network.problems.tolist())

    def check(self, hardware: Hardware, now: Provenance | None = None) -> None:
        if self.weights:
            self.warn_of(self.differences(hardware, now or Provenance()))

    def differences(self, hardware: Hardware, now: Provenance) -> list[str]:
        """How its training differed from this use, as phrases that follow "was trained"."""
        is_other = self.hardware not in ("", hardware.name)
        return [f"for {self.hardware} and not {hardware.name}"] if is_other else []

    def warn_of(self, differences: list[str]) -> None:
        """Gives one warning that lists the `differences`, if there are any."""
        if differences:
            warn(
                f"the model {self.id} was trained {', and '.join(differences)}, so its picks may "
                "be poorer here; train or refine a model on this device"
            )

    def packed(self) -> tuple[Header, Arrays]:
        networks = self.networks
        header: Header = {
            **self.provenance._asdict(),
            # The format has the fields of both kinds. Each kind fills in its own.
            "ranks_catalogue": False,
            "refined": 0,
            "analytical": 0.0,
            "features": None,
            "encoding": None,
            "failures": (),
            "networks": [
                {name: getattr(each, name) for name in ("kind", "members", "widths", "uncertainty")}
                | {"problems": len(each.problems)}
                for each in networks
            ],
        }
        # All the networks share two arrays, because each array slows the first lookup.
        numbers = (part for n in networks for part in (n.low, n.high, *n.weights, *n.biases))
        return header, {
            "candidates": text_array(self.timed),
            "parameters": np.concatenate([[], *(part.ravel() for part in numbers)]).astype("<f4"),
            "problems": np.array([p for n in networks for p in n.problems.tolist()], "<i8"),
        }


def shared_fields(header: Header, arrays: Arrays) -> dict[str, Any]:
    """The fields of a `NetworkModel`, read from its file."""
    return {
        "hardware": str(header["hardware"]),
        "provenance": Provenance(*(str(header[name]) for name in Provenance._fields)),
        "networks": tuple(_networks(header["networks"], arrays)),
        "timed": arrays["candidates"].tobytes().decode(),
    }


def listed(candidates: Mapping[Any, Sequence[Candidate]]) -> str:
    """Each variant's candidates as a model file's JSON. Those under None have no variant."""
    places: dict[Candidate, int] = {}
    variants = [
        (variant, [places.setdefault(candidate, len(places)) for candidate in each])
        for variant, each in candidates.items()
    ]
    document = {
        "candidates": [(candidate.kernel, candidate.config) for candidate in places],
        "variants": [entry for entry in variants if entry[0]],
    }
    return json.dumps(document, separators=(",", ":"))


def _networks(entries: list[dict[str, Any]], arrays: Arrays) -> Iterator[Network]:
    parameters = arrays["parameters"].astype(np.float32).ravel()
    problems = arrays["problems"].astype(np.int64).ravel()
    require(bool((np.abs(parameters) < _LARGEST_NUMBER).all()), "a parameter is wild")

    def take(*shape: int) -> Any:
        nonlocal parameters
        require(min(shape) > 0 and math.prod(shape) <= len(parameters), "its layers do not fit")
        taken, parameters = parameters[: math.prod(shape)], parameters[math.prod(shape) :]
        return taken.reshape(shape)

    for entry in entries:
        members, widths, count = entry["members"], entry["widths"], entry["problems"]
        low, high = take(widths[0]), take(widths[0])
        weights = tuple(take(members, *layer) for layer in itertools.pairwise(widths))
        biases = tuple(take(members, width) for width in widths[1:])
        uncertainty = Uncertainty(*map(float, entry["uncertainty"]))
        require(bool((low <= high).all()), "a range is empty")
        require(all(0 <= each < _LARGEST_NUMBER for each in uncertainty), "an uncertainty is wild")
        yield Network(weights, biases, low, high, problems[:count], uncertainty, str(entry["kind"]))
        problems = problems[count:]
    require(not len(parameters), "its layers do not fit")
