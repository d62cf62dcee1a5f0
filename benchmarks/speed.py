"""A whole recorded search beside generate and CTranslate2: python -m benchmarks.speed"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from itertools import groupby

import torch
import transformers as tf

import beamviz
from benchmarks.workloads import WORKLOADS, Contenders, Workload


def seconds(action: Callable[[], object]) -> float:
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    start = time.perf_counter()
    action()
    wait()
    return time.perf_counter() - start


def measure(contenders: Contenders, load: Workload, has_peer: bool, repeats: int) -> list[str]:
    """One row of the table. The contenders take turns, so that a noisy moment costs all of them."""
    ways = {"generate": contenders.by_generate, "beamviz": contenders.by_beamviz}
    ways |= {"peer": contenders.by_ctranslate2} if has_peer else {}
    runs = {name: functools.partial(way, load) for name, way in ways.items()}
    first = seconds(runs["beamviz"])
    outputs = {name: run() for name, run in runs.items()}
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(repeats):
        for name, run in runs.items():
            time.sleep(0.2)  # lets the last contender's threads stop spinning
            times[name].append(seconds(run))
    took = {name: statistics.median(values) for name, values in times.items()}
    weights = [weight.detach() for weight in contenders.step_weights()]
    floor = load.tokens * min(seconds(lambda: [weight.sum() for weight in weights]) for _ in range(5))
    peer = ["-", "-"]
    if has_peer:
        same = outputs["peer"][0] == outputs["generate"][0]
        peer = [f"{took['peer']:.2f}" + "*" * (not same), f"{took['peer'] / took['beamviz']:.2f}"]
    return [
        str(load),
        f"{took['generate']:.2f}",
        peer[0],
        f"{took['beamviz']:.2f}",
        f"{floor:.2f}",
        f"{took['generate'] / took['beamviz']:.2f}",
        peer[1],
        f"{max(0, first - took['beamviz']):.1f}",
        "yes" if outputs["beamviz"] == outputs["generate"] else "NO",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--random-weights", action="store_true", help="download nothing; leaves out CTranslate2")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", default="", help="only workloads whose name holds this")
    options = parser.parse_args()
    tf.logging.set_verbosity_error()
    tf.logging.disable_progress_bar()
    beamviz.Search  # noqa: B018  Importing is not part of the set-up that is measured.
    where = torch.cuda.get_device_name() if options.device == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    print(f"{where}; torch {torch.__version__}, transformers {tf.__version__}; seconds, median of {options.repeats}\n")
    print(
        "| Model; prompt x beams x new tokens | generate | CTranslate2 | beamviz | Floor "
        "| Over generate | Over CTranslate2 | Set-up | Equal |"
    )
    print("|---" * 9 + "|")
    for name, loads in groupby((load for load in WORKLOADS if options.only in str(load)), lambda load: load.model):
        contenders = Contenders(name, options.device, options.random_weights)
        has_peer = contenders.load_ctranslate2()
        for load in loads:
            print(f"| {' | '.join(measure(contenders, load, has_peer, options.repeats))} |", flush=True)
    print("\nEqual: all of beamviz's sequences are generate's. *: CTranslate2's best sequence is not generate's.")


if __name__ == "__main__":
    main()
