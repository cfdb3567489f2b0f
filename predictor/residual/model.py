"""The model of kernels that tilecast can run: analytical times, and learned corrections of them."""

from __future__ import annotations

import importlib
import io
import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from tilecast.hardware_models.errors import InvalidInputError
from tilecast.hardware_models.hardware import Hardware
from tilecast.kernels.candidate import Candidate
from tilecast.kernels.catalogue import candidate_from, has_counts, listed_families, stored_version
from tilecast.kernels.family import Family
from tilecast.kernels.gemm.problem import Variant
from tilecast.kernels.library import LibraryFamily
from tilecast.predictor.correction import MOST_NETWORKS, suits_core
from tilecast.predictor.model import Arrays, Header, contents_of, require
from tilecast.predictor.network import Network, NetworkModel, shared_fields
from tilecast.predictor.provenance import Provenance
from tilecast.predictor.ranker import CandidateOptions, Ranker
from tilecast.predictor.residual.gemm_features import (
    METHOD,
    NAMES,
    analytical_signature,
)

if TYPE_CHECKING:
    from tilecast.predictor.calibration import Fit
    from tilecast.predictor.measurements import Measurements
    from tilecast.predictor.table.model import TableModel

# The module and class of each operation's analytical ranker. It is imported on first use.
ANALYTICAL_RANKERS = {
    "gemm": ("tilecast.predictor.residual.gemm", "GemmRanker"),
    "conv": ("tilecast.predictor.residual.conv", "ConvRanker"),
    "grouped_gemm": ("tilecast.predictor.residual.grouped", "GroupedRanker"),
}
# Likewise for each vendor's library. One that is not here is ranked by its own heuristic alone.
LIBRARY_RANKERS = {
    "cublaslt": ("tilecast.predictor.residual.cublaslt", "CublasLtRanker"),
    "hipblaslt": ("tilecast.predictor.tensile.installed", "HipblasltRanker"),
}
# The module that has the `NAMES` of a network's features, by the first word of its `kind`. Any
# other network corrects tilecast's own GEMM kernels, and must suit the C core.
_FEATURES = {
    "hipblaslt": "tilecast.predictor.tensile.solution_features",
    "conv": "tilecast.predictor.residual.conv_features",
    "grouped": "tilecast.predictor.residual.grouped_features",
    "cublaslt": "tilecast.predictor.residual.cublaslt_features",
}
# In a model file: the `kind` of the networks that correct convolutions, and the start of the name
# of an array that holds the model of a user's operation.
CONV_KIND, _OPERATION_PREFIX = "conv", "operation."
_MOST_UNITS_LOG2 = 16
# From the first of these to the last, our kernels keep their occupancy and their matrix
# instructions, so one model serves all. `benchmarks/compiler_change.py` checks a newer one.
_ALIKE_ON_HOPPER = re.compile(r"triton 3\.[6-9]\.")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ResidualModel(NetworkModel):
    """Each network corrects one kind of problem's analytical times, and those of a kind add up.

    With no networks, it is the analytical model.
    """

    # False if it ranks only the candidates that it was trained on.
    ranks_catalogue: bool = True
    # How many of the last networks came from a store's trials. The next refit replaces them.
    refined: int = 0
    # The `analytical_signature` at training, which tells when the model under it has changed.
    analytical: float = 0.0
    # The name of a GPU that uses it for want of a model of its own. It is not saved.
    lent_to: str = ""
    # A user's operation has no analytical model to correct, so it gets a table model, by `op`.
    operations: Mapping[str, TableModel] = field(default_factory=dict)

    @property
    def weights(self) -> Sequence[Any]:
        tables = (self.operations[op] for op in sorted(self.operations))
        return [*super().weights, *(array for table in tables for array in table.weights)]

    @cached_property
    def timed_candidates(self) -> dict[Variant | None, list[Candidate]]:
        """The candidates timed in training, by variant and under None all, less removed kernels."""
        document = json.loads(self.timed)
        every = [candidate_from(*entry) for entry in document.get("candidates", ())]
        lists: dict[Variant | None, Sequence[int]] = {None: range(len(every))}
        lists |= {Variant(*variant): places for variant, places in document.get("variants", ())}
        return {
            variant: [candidate for place in places if (candidate := every[place])]
            for variant, places in lists.items()
        }

    def ranker(self, op: str, hardware: Hardware, options: CandidateOptions) -> Ranker:
        if op in ANALYTICAL_RANKERS:
            return self._analytical_ranker(op, hardware, options)
        if op not in self.operations:
            return Ranker()
        families = {each.family: None for each in options.own if each.family.operation == op}
        self.warn_of(self.other_versions(families))
        return self.operations[op].ranker(op, hardware, options)

    def _analytical_ranker(self, op: str, hardware: Hardware, options: CandidateOptions) -> Ranker:
        def made(module: str, name: str, options: CandidateOptions) -> Ranker:
            ranker: Ranker = getattr(importlib.import_module(module), name)(self, hardware, options)
            return ranker

        chosen = dict.fromkeys(each.family for each in options.ours or ())
        libraries = [
            family
            for family in dict.fromkeys([*options.libraries, *chosen])
            if isinstance(family, LibraryFamily) and family.operation == op
        ]
        if not libraries:
            return made(*ANALYTICAL_RANKERS[op], options)
        from tilecast.predictor.residual.libraries import JoinedRanker

        if options.ours:
            options = options._replace(ours=[c for c in options.ours if c.family not in libraries])
        modelled = LIBRARY_RANKERS if hardware.speeds else {}
        parts = {
            each: made(*modelled[each.name], options) if each.name in modelled else Ranker()
            for each in libraries
        }
        return JoinedRanker(made(*ANALYTICAL_RANKERS[op], options), parts, hardware, options)

    def fit(
        self,
        measurements: Measurements,
        hardware: Hardware,
        *,
        seed: int = 0,
        rivals: Sequence[ResidualModel] = (),
        seen: Collection[int] = (),
    ) -> Fit[ResidualModel]:
        """Returns this model with a network added for each kind of problem that was measured.

        The `rivals` are scored on the same held-out problems. No problem whose fingerprint is
        in `seen` counts towards the scores.
        """
        from tilecast.predictor.residual.training import ResidualTraining

        return ResidualTraining(self, hardware, seed, rivals, seen).run(measurements)

    def listed_families(self, hardware: Hardware) -> Sequence[Family]:
        return listed_families(hardware)

    def check(self, hardware: Hardware, now: Provenance | None = None) -> None:
        if self.ranks_catalogue:
            fits = (self.hardware == "cpu") == hardware.is_cpu or self.hardware == hardware.name
        else:
            fits = all(c.family.on_cpu == hardware.is_cpu for c in self.timed_candidates[None])
        if self.networks and not fits:
            raise InvalidInputError(
                f"the model {self.id} is for {self.hardware}, whose kernels do not run on "
                f"{hardware.name}; give a model for this device, or none"
            )
        super().check(hardware, now)

    def differences(self, hardware: Hardware, now: Provenance) -> list[str]:
        is_lent = self.lent_to == hardware.name
        if not is_lent and (found := super().differences(hardware, now)):
            return found
        then = self.provenance
        # One device goes by several names.
        then = then._replace(device="") if is_lent or then.is_from(hardware) else then
        if hardware.is_hopper and all(_ALIKE_ON_HOPPER.match(x.compiler) for x in (then, now)):
            then = then._replace(compiler="")
        found = [
            f"with the {name} {ours} and not {theirs}"
            for name, ours, theirs in zip(("device", "compiler", "timing"), then, now, strict=False)
            # After a semicolon comes how the samples were counted, which changes no kernel.
            if ours and theirs and ours.partition(";")[0] != theirs.partition(";")[0]
        ]
        if not self.networks:
            return found
        found += self.other_versions(listed_families(hardware))
        if not is_lent and self.is_for_other_speeds(hardware):
            found.append("on another description or version of the analytical model")
        return found

    def is_for_other_speeds(self, hardware: Hardware) -> bool:
        """Whether the analytical times that it corrects are not those that it was trained on."""
        if not (self.networks and hardware.speeds):
            return False
        return abs(analytical_signature(hardware) - self.analytical) > 0.01

    def lent(self, hardware: Hardware) -> ResidualModel:
        """The model for another GPU of its architecture, whatever that one's compute units.

        A correction fades outside the range of its training, which had one count of units. But
        it corrects what happens within a unit, and the analytical model does the counting.
        """
        networks = []
        for network in self.networks:
            names = _feature_names(source) if (source := _source_of(network)) else NAMES
            places = [place for place, name in enumerate(names) if name == "compute_units"]
            # A feature that never varied in training has no weight, so only its range changes.
            low, high = network.low.copy(), network.high.copy()
            low[places], high[places] = 0, _MOST_UNITS_LOG2
            networks.append(network._replace(low=low, high=high))
        return replace(self, networks=tuple(networks), lent_to=hardware.name, timed="{}")

    def other_versions(self, families: Iterable[Family]) -> list[str]:
        """A phrase for each of the families that has changed since training."""
        versions = dict(each.partition("@")[::2] for each in self.provenance.kernel_version.split())
        return [
            f"on another version of {family.name}"
            for family in families
            if family.name in versions and versions[family.name] != stored_version(family)
        ]

    def packed(self) -> tuple[Header, Arrays]:
        header, arrays = super().packed()
        header |= {name: getattr(self, name) for name in ("ranks_catalogue", "refined")}
        header |= {"analytical": self.analytical, "features": NAMES}
        for source in sorted(filter(None, set(map(_source_of, self.networks)))):
            header[f"{source}_features"] = _feature_names(source)
        for op, table in sorted(self.operations.items()):
            arrays[_OPERATION_PREFIX + op] = np.frombuffer(table.to_bytes(), np.uint8)
        return header, arrays

    @classmethod
    def unpacked(cls, header: Header, arrays: Arrays) -> Self:
        fields = shared_fields(header, arrays)
        networks = fields["networks"] = _with_every_feature(fields["networks"], header["features"])
        require(0 <= int(header["refined"]) <= len(networks), "a wrong count")
        kinds = [network.kind for network in networks]
        for network in networks:
            require(kinds.count(network.kind) <= MOST_NETWORKS, "it has too many networks")
            is_known = network.widths[0] == len(NAMES) or bool(_source_of(network))
            require(is_known and suits_core(network), "a wrong shape")
        return cls(
            **fields,
            ranks_catalogue=bool(header["ranks_catalogue"]),
            refined=int(header["refined"]),
            analytical=float(header["analytical"]),
            operations={
                name.removeprefix(_OPERATION_PREFIX): _table_model(array)
                for name, array in arrays.items()
                if name.startswith(_OPERATION_PREFIX)
            },
        )

    def verify(self, header: Header) -> None:
        require(all(map(has_counts, self.timed_candidates[None])), "a knob is no count")
        for network in filter(_source_of, self.networks):
            names = _feature_names(source := _source_of(network))
            require(header[f"{source}_features"] == names, "its features are unknown")
            require((network.widths[0], network.widths[-1]) == (len(names), 1), "a wrong shape")


ANALYTICAL = ResidualModel()


def _table_model(content: Any) -> TableModel:
    from tilecast.predictor.table.model import TableModel

    header, arrays = contents_of(io.BytesIO(content.tobytes()))
    model = TableModel.unpacked(header, arrays)
    model.verify(header)
    return model


def _source_of(network: Network) -> str:
    """Its key in `_FEATURES`, or an empty string."""
    word = network.kind.partition(" ")[0]
    return word if word in _FEATURES else ""


def _feature_names(source: str) -> list[str]:
    return list(importlib.import_module(_FEATURES[source]).NAMES)


def _with_every_feature(networks: tuple[Network, ...], names: list[str]) -> tuple[Network, ...]:
    """Pads the networks of format version 1, which lacks the last few features."""
    if names == list(NAMES):
        return networks
    require(names == list(NAMES[: -len(METHOD)]), "its features are unknown")
    return tuple(network.with_idle_inputs(len(METHOD)) for network in networks)
