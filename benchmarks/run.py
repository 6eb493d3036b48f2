"""Prints each op's speed against its fastest peer, as a Markdown table."""

import argparse
import statistics
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks import (
    alignment,
    concepts,
    corners,
    descriptors,
    episodes,
    estimators,
    fresh,
    generators,
    instruction_sets,
    layers,
    mixtures,
    neighbors,
    rectifier,
    regions,
    similarity,
    sparsity,
    tokens,
    utilities,
    words,
)
from benchmarks.harness import (
    Call,
    Case,
    integer_rate,
    measure_limits,
    read_rate,
    seconds,
    seconds_with_results_kept,
)
from benchmarks.tables import Row, report
from univfast import ops

COLUMNS = "Op", "Shape", "Fastest peer", "Other peers", "Time, ms", "Ratio", "Share of limit"

BENCHMARKS = {
    benchmark.__name__: benchmark
    for benchmark in (
        sparsity.topk,
        sparsity.topk_keywords,
        sparsity.content_sparsity,
        mixtures.fisher_vector,
        mixtures.both_encodings,
        regions.region_pool,
        regions.region_scores,
        alignment.roi_align,
        alignment.roi_align_both_passes,
        alignment.pyramid_align,
        alignment.pyramid_align_both_passes,
        neighbors.rectify,
        similarity.cosine_knn,
        similarity.k_neighbors_classifier,
        rectifier.rectifier,
        layers.layers,
        layers.layer_overhead,
        estimators.gaussian_mixture,
        estimators.linear_svm,
        estimators.linear_svm_cv,
        estimators.ridge_classifier_cv,
        concepts.concept_bank,
        concepts.semantic_code,
        episodes.prototype_episodes,
        episodes.knn_episodes,
        episodes.svm_episodes,
        generators.generator_tuning,
        descriptors.dense_sift,
        descriptors.image_to_fisher,
        words.word_file,
        words.vocabulary_search,
        corners.topk_corners,
        corners.sparsity_corners,
        corners.region_corners,
        corners.backward_corners,
        estimators.svm_corners,
        estimators.gaussian_mixture_corners,
        utilities.utilities,
    )
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="OP", help=f"from {', '.join(BENCHMARKS)}")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--skip", nargs="+", default=[], metavar="PEER", help="peers, or 'all'")
    parser.add_argument("--seconds", type=float, default=0.3, help="time spent on each timing")
    parser.add_argument("--fresh", type=int, metavar="SEED", help="draw new headline shapes")
    parser.add_argument("--avx2", action="store_true", help="hold us and the peers to AVX2")
    parser.add_argument("--keep", action="store_true", help="keep results, so memory is fresh")
    parser.add_argument("--save", type=Path, metavar="FILE.csv", help="also write the table there")
    parser.add_argument("--images", type=Path, metavar="DIR", help="JPEGs whose features to search")
    parser.add_argument("--random-weights", action="store_true", help="for those features, offline")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(BENCHMARKS):
        parser.error(f"unknown op {unknown.pop()!r}")
    return arguments


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.0f}" if seconds >= 0.1 else f"{seconds * 1e3:.3g}"


def _list(ratios: dict[str, float]) -> str:
    return ", ".join(f"{peer} {ratio:.1f}" for peer, ratio in ratios.items())


def _row(*cells: str) -> Row:
    return dict(zip(COLUMNS, cells, strict=True))


def measure(arguments: argparse.Namespace) -> Iterator[Row]:
    """The first row is the machine's own. A shape in parentheses is not in its op's mean."""
    device = arguments.device
    bandwidth, rate = measure_limits(device)
    limits = f"{bandwidth / 1e9:,.0f} GB/s, {rate / 1e9:,.0f} GFLOP/s"
    if device.type == "cuda":
        machine, screen_rate = torch.cuda.get_device_name(device), None
    else:
        machine = "{instruction_set}, {threads} threads".format(**ops.runtime_info())
        held = "held to AVX2" if arguments.avx2 else "not held"
        machine += f", peers {held} ({instruction_sets.of_peers()})"
        screen_rate = integer_rate()
        limits += f", {screen_rate / 1e9:,.0f} GOP/s in integers"
    machine += ", results kept" if arguments.keep else ""
    yield _row("machine", f"{machine}, torch {torch.__version__}: {limits}", "", "", "", "", "")

    def least_time(case: Case) -> tuple[float, str]:
        memory_rate = bandwidth
        if case.scanned is not None and case.scanned.is_cpu:
            memory_rate = read_rate(case.scanned, arguments.seconds / 3)
        memory = case.bytes_moved / memory_rate, "memory"
        if case.screened and screen_rate:
            return max(memory, (case.flops / screen_rate, "integer product"))
        return max(memory, (case.flops / rate, "arithmetic"))

    def timed(call: Call, case: Case) -> float:
        if arguments.keep:
            return seconds_with_results_kept(call, device, arguments.seconds, case.bytes_moved)
        return seconds(call, device, arguments.seconds)

    for name in arguments.names or BENCHMARKS:
        torch.manual_seed(0)
        headline: list[dict[str, float]] = []
        for case in BENCHMARKS[name](device):
            ours = timed(case.ours, case)
            floor, limit = least_time(case)
            ratios = {
                peer: timed(call, case) / case.peer_share / ours
                for peer, call in case.peers.items()
                if not {peer, "all"} & set(arguments.skip)
            }
            shape = case.shape if case.in_mean else f"({case.shape})"
            fastest = min(ratios, key=ratios.__getitem__, default="none")
            others = _list({peer: ratio for peer, ratio in ratios.items() if peer != fastest})
            sample = f", timed on {case.peer_share:.1%}" if case.peer_share < 1 else ""
            ratio, share = f"{ratios[fastest]:.2f}" if ratios else "", f"{floor / ours:.0%} {limit}"
            yield _row(name, shape, fastest + sample, others, _milliseconds(ours), ratio, share)
            if case.in_mean and ratios:
                headline.append(ratios)
        if headline:
            mean = statistics.geometric_mean(min(ratios.values()) for ratios in headline)
            peers = [peer for peer in headline[0] if all(peer in ratios for ratios in headline)]
            each = {peer: statistics.geometric_mean(r[peer] for r in headline) for peer in peers}
            others = _list(each) if len(each) > 1 else ""
            yield _row(name, "geometric mean", "", others, "", f"{mean:.2f}", "")


def main() -> None:
    arguments = parse_arguments()
    if arguments.avx2:
        instruction_sets.hold_to_avx2()
    tokens.FOLDER, tokens.PRETRAINED = arguments.images, not arguments.random_weights
    if arguments.fresh is not None:
        fresh.replace_shapes(arguments.fresh)
    report(measure(arguments), 4, arguments.save)


if __name__ == "__main__":
    main()
