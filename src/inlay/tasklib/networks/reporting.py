"""What the commands say of a bundle of plain graphs, for any task that has nothing more to say."""

import time
from collections.abc import Mapping

import numpy as np

from inlay.backends.handover import TrialInputs
from inlay.backends.loader import Loaded
from inlay.backends.stored_runs import plausible_sample
from inlay.backends.toolchain import Estimates
from inlay.bundle.folder import Bundle
from inlay.bundle.manifest import Manifest
from inlay.load.samples.dataset import Sample, made_up_sample
from inlay.results import GraphEstimate, NodeVerdict, Placement, PrecisionTried, RepairCost, SampleRun, Timing
from inlay.task_results import GraphSummary, NetworkBench, NetworkBuild, TaskScore
from inlay.tasklib.latency import percentiles


def network_build(manifest: Manifest, sample_run: SampleRun | None, task: TaskScore | None = None) -> NetworkBuild:
    graphs = []
    for name, component in manifest.components.items():
        inputs = {tensor.name: tensor.shape for tensor in component.inputs}
        places = tuple("cpu" if stage.on_host else "npu" for stage in component.stages)
        graphs.append(GraphSummary(name, inputs, places))

    first_component = next(iter(manifest.components.values()))
    estimate = None
    if first_component.estimate:
        estimate = first_component.estimate.to(GraphEstimate)

    changes = manifest.changes
    return NetworkBuild(
        operators=changes.operators,
        graphs=tuple(graphs),
        calibration_samples=manifest.calibration.samples,
        placement=_placement(manifest),
        rewrites=changes.rewrites,
        repair_costs={name: cost.to(RepairCost) for name, cost in changes.repair_costs.items()},
        sample=sample_run,
        estimate=estimate,
        task=task,
        candidates=tuple(candidate.to(PrecisionTried) for candidate in changes.candidates),
    )


def _placement(manifest: Manifest) -> Placement:
    components = manifest.components.values()
    if manifest.compiled:
        npu_nodes = manifest.compiled.placement.npu_nodes
    else:
        npu_nodes = sum(component.placement.npu_nodes for component in components if component.placement)
    fallbacks = manifest.changes.fallbacks
    return Placement(
        npu_nodes=npu_nodes,
        cpu_nodes=len(fallbacks),
        partitions=max(component.partitions for component in components),
        fallbacks=tuple(node.to(NodeVerdict) for node in fallbacks),
    )


def network_bench(estimates: Estimates) -> NetworkBench:
    first_graph = next(iter(estimates.components.values()))
    return NetworkBench(first_graph, estimates.components)


def time_each_graph(loaded: Loaded, mode: str, runs: int) -> tuple[list[Timing], str]:
    timings = []
    for name, component in loaded.components.items():
        (sample,) = made_up_sample(component.inputs)
        component.run(sample)  # The first run warms up.
        clock = [time.perf_counter()]
        for _ in range(runs):
            component.run(sample)
            clock.append(time.perf_counter())
        timings.append(Timing(mode, name, percentiles(np.diff(clock))))
    return timings, "The inputs are made up."


def trial_of_each_graph(bundle: Bundle, given: Mapping[str, Sample]) -> list[TrialInputs]:
    """For an export's self-test. A component with no `given` sample gets a made-up one."""
    trials = []
    for name in bundle.manifest.components_with_own_weights:
        sample = given.get(name) or plausible_sample(bundle.manifest.components[name])
        trials.append(TrialInputs([name], sample))
    return trials
