"""Optimise random models, and compare each result with its original in onnxruntime. Exits with 1 on a finding."""

import argparse
import queue
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import onnx.printer

from .generate import generate
from .judge import MODES
from .shrink import shrink
from .worker import Worker


def parse(argv):
    parser = argparse.ArgumentParser(prog="python -m random_models", description=__doc__)
    parser.add_argument("--count", type=int, default=500, help="how many seeds to try (default: 500)")
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes to judge in")
    parser.add_argument("--mode", choices=["both", *MODES], default="both", help="whether the optimiser verifies")
    parser.add_argument("--passes", nargs="+", default=[], metavar="NAME", help="opt-in passes to run as well")
    parser.add_argument("--show", type=int, metavar="SEED", help="shrink the model of this seed, and print it")
    return parser.parse_args(argv)


def verdicts(seeds, jobs, modes, passes):
    """Each seed with its verdict, in order."""
    idle = queue.SimpleQueue()

    def judge(seed):
        worker = idle.get()
        try:
            return seed, worker.judge(generate(seed), modes, passes)
        finally:
            idle.put(worker)

    with ExitStack() as stack:
        for _ in range(jobs):
            idle.put(stack.enter_context(Worker()))
        threads = ThreadPoolExecutor(jobs)
        stack.callback(threads.shutdown, cancel_futures=True)
        yield from threads.map(judge, seeds)


def survey(seeds, jobs, modes, passes):
    totals, kinds = Counter(), Counter()
    for seed, verdict in verdicts(seeds, jobs, modes, passes):
        for finding in verdict.findings:
            print(f"seed {seed}: {finding}", flush=True)
        if verdict.skipped.startswith(("crash", "hang")):
            print(f"seed {seed}: skipped, no finding: {verdict.skipped}", flush=True)
        totals.update(ran=not verdict.skipped, rewritten=verdict.rewritten, failed=bool(verdict.findings))
        totals.update(runs=verdict.runs, runs_at_zero=verdict.runs_at_zero)
        kinds.update({f"{finding.kind} ({finding.mode})" for finding in verdict.findings})
    print(f"{len(seeds)} models: {totals['ran']:d} ran, {totals['rewritten']:d} were rewritten")
    print(f"{totals['runs']} runs compared, {totals['runs_at_zero']} of them with a size of 0")
    print(f"{totals['failed']:d} models with findings")
    for kind, count in sorted(kinds.items()):
        print(f"{count:6} {kind}")
    return bool(totals["failed"])


def show(seed, modes, passes):
    case = generate(seed)
    with Worker() as worker:
        verdict = worker.judge(case, modes, passes)
        if verdict.findings:
            first = verdict.findings[0]

            def still_fails(smaller):
                findings = worker.judge(smaller, [first.mode], passes).findings
                return any(finding.kind == first.kind for finding in findings)

            case = shrink(case, still_fails)
            verdict = worker.judge(case, modes, passes)
    print(onnx.printer.to_text(case.model))
    for finding in verdict.findings:
        print(f"# {finding}")
    if not verdict.findings:
        print(f"# no finding {verdict.skipped}".rstrip())
    for mode, names in verdict.applied.items():
        print(f"# applied ({mode}): {', '.join(names) or 'nothing'}")
    return bool(verdict.findings)


def main(argv=None):
    options = parse(argv)
    modes = MODES if options.mode == "both" else [options.mode]
    if options.show is not None:
        return int(show(options.show, modes, options.passes))
    seeds = range(options.start, options.start + options.count)
    return int(survey(seeds, options.jobs, modes, options.passes))


if __name__ == "__main__":
    sys.exit(main())
