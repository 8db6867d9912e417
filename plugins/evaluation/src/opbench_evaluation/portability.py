"""One model's candidates on several chips."""

from collections import defaultdict
from collections.abc import Sequence

from attrs import frozen

from opbench_evaluation.scores import Scores
from opbench_evaluation.verdicts import mean_speedup


@frozen(kw_only=True)
class OnDevice:
    device: str
    run: str
    accuracy: float
    speedup: float | None
    """Over that chip's own baseline."""


@frozen(kw_only=True)
class Portability:
    """Over the ops that every chip was asked, since one that was asked fewer would otherwise look better or worse."""

    model: str
    operators: int
    solved_everywhere: float
    devices: tuple[OnDevice, ...]


def portability(runs: Sequence[Scores]) -> list[Portability]:
    """Of each model that ran on more than one model of device."""
    by_model: dict[str, list[Scores]] = defaultdict(list)
    for run in runs:
        by_model[run.model].append(run)
    tables = []
    for model, own in by_model.items():
        common = set.intersection(*({each.op for each in run.operators} for run in own))
        if common and len({run.device for run in own}) > 1:
            solved = [[each for each in run.operators if each.op in common and each.solved] for run in own]
            everywhere = set.intersection(*({each.op for each in outcomes} for outcomes in solved))
            devices = tuple(
                OnDevice(
                    device=run.device,
                    run=run.run,
                    accuracy=len(outcomes) / len(common),
                    speedup=mean_speedup(each.speedup for each in outcomes),
                )
                for run, outcomes in zip(own, solved, strict=True)
            )
            share = len(everywhere) / len(common)
            tables.append(Portability(model=model, operators=len(common), solved_everywhere=share, devices=devices))
    return tables
