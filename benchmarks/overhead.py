"""Measure what keeping the record costs, and how that grows with a search: python -m benchmarks.overhead"""

import time
from collections import Counter

import torch
import transformers as tf

import beamviz
from benchmarks.workloads import WORKLOADS, Contenders


def profile(search: beamviz.Search) -> tuple[float, float, float]:
    """Run a search, and return its seconds in total, outside the model, and in recording.

    Recording is what remains without the model, the rules and the strategy, which any search must run.
    """
    stepper = search._branch.stepper
    spent = Counter()

    def watch(owner: object, name: str) -> None:
        method = getattr(owner, name)

        def timed(*args):
            start = time.perf_counter()
            result = method(*args)
            spent[name] += time.perf_counter() - start
            return result

        setattr(owner, name, timed)

    watch(stepper.session.runner, "next_logits")
    watch(stepper.chain, "apply")
    watch(stepper.strategy, "select")
    watch(stepper.strategy, "settle")
    start = time.perf_counter()
    search.run()
    total = time.perf_counter() - start
    return total, total - spent["next_logits"], total - spent.total()


def record_bytes(search: beamviz.Search) -> int:
    tables = (
        table
        for step in search.steps
        for table in (step.entries, step.top_logprobs, step.frontier.rows, step.frontier.pool)
    )
    return sum(table.nbytes for table in tables) + search.nodes.map.values().bytes()


def main() -> None:
    tf.logging.set_verbosity_error()
    tf.logging.disable_progress_bar()
    contenders = Contenders(WORKLOADS[0].model, "cpu", random_weights=False)
    print("| Search | Step, ms | Outside the model | Recording |\n|---|---|---|---|")
    for workload in WORKLOADS[:3]:
        searches = (
            beamviz.Search(contenders.model, contenders.prompt(workload.prompt), **workload.settings) for _ in range(4)
        )
        total, outside, recording = min(map(profile, searches))
        print(f"| {workload} | {1e3 * total / workload.tokens:.1f} | {outside / total:.1%} | {recording / total:.1%} |")

    table = torch.randn(1000, 1000, generator=torch.Generator().manual_seed(0))
    print("\n| Beams x steps | Nodes | Record, kB | Outside the model, ms |\n|---|---|---|---|")
    for beams, steps in ((8, 200), (8, 2000), (80, 200)):
        searches = [
            beamviz.Search(lambda ids: table[ids[:, -1]], [0], num_beams=beams, max_new_tokens=steps) for _ in range(3)
        ]
        outside = min(profile(search)[1] for search in searches)
        nodes, size = len(searches[0].nodes), record_bytes(searches[0])
        print(f"| {beams} x {steps} | {nodes:,} | {size / 1e3:,.0f} | {1e3 * outside:,.0f} |")


if __name__ == "__main__":
    main()
