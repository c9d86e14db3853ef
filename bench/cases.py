"""What the suite runs: a case is WORKLOAD[:BATCH][/inference], against several contenders."""

import re
from typing import NamedTuple

from bench import contenders, methods
from bench.jobs import LOOPS
from bench.workloads import MAIN, OPTIMIZE_NET, RECIPES, Recipe

GROUPS = {
    "training": [*MAIN, "resnet50:16"],
    "inference": [f"{name}/inference" for name in ("resnet50", "densenet121", "vit_b_16")],
    "optimize-net": [f"{name}{mode}" for name in OPTIMIZE_NET for mode in ("/inference", "")],
}
_PEERS = ["eager", "checkpoint", "compile", "compile@0.5"]
_BUDGETS = ["memopt", "memopt@1.0", "memopt@0.5", "memopt@0.25", "memopt@0.15", "memopt@min"]
_POLICIES = ["unshared@1.0", "keyed@1.0", "unshared@0.5", "keyed@0.5"]
_EXTRAS = {
    "resnet50": [*_POLICIES, "offload@0.25", "compile@0.2"],
    "densenet121": ["reduce-overhead"],
    "efficientnet_b0": ["reduce-overhead"],
    "vit_b_16": ["offload@0.15", "offload@min", "compile@0.2"],
    "gpt2": ["memopt@0.4", "memopt@0.1", "compile@0.2"],
}


class Case(NamedTuple):
    workload: str
    batch: int | None  # None is the workload's own
    inference: bool

    @staticmethod
    def parse(text: str) -> "Case":
        match = re.fullmatch(r"([\w-]+)(?::([1-9]\d*))?(/inference)?", text)
        if match is None or match[1] not in RECIPES:
            raise ValueError(
                f"unknown case {text!r}; give WORKLOAD[:BATCH][/inference] with one of "
                f"{', '.join(RECIPES)}, or a group: {', '.join(GROUPS)}"
            )
        return Case(match[1], int(match[2]) if match[2] else None, bool(match[3]))

    @property
    def recipe(self) -> Recipe:
        return RECIPES[self.workload]

    def usual_contenders(self) -> list[str]:
        if self.workload in OPTIMIZE_NET:
            return ["eager", "reduce-overhead", "memopt", "memopt@min"]
        if self.inference:
            return ["eager", "compile", "memopt", "memopt@0.5", "memopt@0.25", "memopt@0.15"]
        if self.batch:
            return ["eager", "checkpoint", "reduce-overhead", "memopt"]
        return _PEERS + _BUDGETS + _EXTRAS.get(self.workload, [])


class Pair(NamedTuple):
    case: str
    contender: str

    def __str__(self) -> str:
        return f"{self.case}-{self.contender}"


def _chosen(chosen: str | None, usual: list[str]) -> list[str]:
    """In a list with commas, "NAME*" stands for those of the usual contenders that start so."""
    found = []
    for item in chosen.split(",") if chosen else usual:
        found += [c for c in usual if c.startswith(item[:-1])] if item.endswith("*") else [item]
    return found


def loop_pairs(loops: str, chosen: str | None) -> list[Pair]:
    """Each loop's peers come first, since memopt's numbers are checked against theirs."""
    found = []
    for name in LOOPS if loops == "all" else loops.split(","):
        if name not in LOOPS:
            raise ValueError(f"unknown loop {name!r}; give all, or some of {', '.join(LOOPS)}")
        usual = LOOPS[name].methods.split()
        found += [Pair(name, each) for each in sorted(_chosen(chosen, usual), key=methods.is_ours)]
    return list(dict.fromkeys(found))


def pairs(cases: str, chosen: str | None) -> list[Pair]:
    """From lists with commas. torch.compile comes last, as it is by far the slowest to warm up."""
    found = []
    for case in (each for item in cases.split(",") for each in GROUPS.get(item, [item])):
        usual = Case.parse(case).usual_contenders()
        found += [Pair(case, contender) for contender in _chosen(chosen, usual)]
    return sorted(
        dict.fromkeys(found),
        key=lambda pair: contenders.parse(pair.contender)[0] in contenders.COMPILERS,
    )
