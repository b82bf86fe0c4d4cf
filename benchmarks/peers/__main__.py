"""Time basinscope beside its peers: `make bench`, or `python -m benchmarks.peers [ROW...]`.

Each row is printed, and added to OUT/results.md and OUT/results.jsonl, as it ends.
"""

import argparse
import json
import math
import os
import traceback
from dataclasses import asdict
from datetime import datetime
from functools import partial
from pathlib import Path

import torch

from benchmarks.peers import eigenvalues, estimates, large_models, surfaces
from benchmarks.peers.timing import Worker, multiply_rate
from benchmarks.peers.workloads import Setting, train_missing

ROWS = {
    "mlp": surfaces.mlp,
    "adaptive": surfaces.adaptive,
    "guided": surfaces.guided,
    "unseen": partial(surfaces.unseen, examples=256, target=12),
    "unseen-large": partial(surfaces.unseen, examples=4096, target=25),
    "eigenvalues": eigenvalues.resnet,
    "population": eigenvalues.population,
    "estimates": estimates.density_and_trace,
    "exact": surfaces.exact,
    "top-five": eigenvalues.top_five,
    "distilgpt2": partial(eigenvalues.language, model="distilbert/distilgpt2", target=2.5),
    "pythia": partial(eigenvalues.language, model="EleutherAI/pythia-70m", target=1.5),
    "inspect": large_models.language_model,
    "lora": large_models.adapter,
}
OWN_MODELS = {"top-five", "distilgpt2", "pythia", "inspect", "lora"}  # No ResNet-20, and no MLP.
HEADER = """
| Work | Contender | Seconds | Ratio (range) | Target | Error | Peak MB | Notes |
|---|---|---|---|---|---|---|---|"""


def lines(row, rate):
    def line(work, entry, ratio, target, note):
        cells = (work, entry.name, f"{entry.typical:.4g}", ratio, target, f"{entry.error:.1e}")
        return f"| {' | '.join(cells)} | {entry.peak / 1e6:,.0f} | {note} |"

    ours = row.ours
    share = f"{row.operations / ours.typical / rate:.0%} of the multiply rate; "
    yield line(row.work, ours, "", "", share * bool(row.operations) + ours.note)
    for peer in row.peers:
        ratio, pairs = (
            peer.typical / ours.typical,
            [a / b for a in peer.seconds for b in ours.seconds],
        )
        spread = f"{min(pairs):.2f}–{max(pairs):.2f}" if len(pairs) > 1 else "one run"
        target = (
            f"{peer.target}×, {'met' if ratio >= peer.target else 'missed'}" if peer.target else ""
        )
        yield line("", peer, f"{ratio:.2f}× ({spread})", target, peer.note)


def parse():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    names = list(ROWS)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of: {', '.join(names)}")
    parser.add_argument("--out", type=Path, default=Path("out/bench"), help="holds peers/ too")
    parser.add_argument("--resnet", type=Path, help="a checkpoint of examples/cifar_resnet.py")
    parser.add_argument("--mlp", type=Path, help="a checkpoint of the 784-128-64-10 MLP")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=1, help="runs of ours in the shorter rows")
    parser.add_argument(
        "--reference-seconds", type=float, default=math.inf, help="to spend on the exact surface"
    )
    parser.add_argument("--exact-side", type=int, default=21, help="of the exact ResNet surface")
    parser.add_argument("--tiny", action="store_true", help="only rehearse the harness")
    options = vars(parser.parse_args())
    rows, out = options.pop("rows") or names, options["out"].resolve()
    if unknown := set(rows) - set(names):
        parser.error(f"no row {unknown.pop()!r}; choose from {', '.join(names)}")
    if min(options[name] for name in ("threads", "rounds")) < 1:
        parser.error("--threads and --rounds must be 1 or more")
    if options["exact_side"] < 6:
        parser.error("--exact-side must be 6 or more, since the loop is timed on 26 points")
    if not (out / "peers").is_dir():
        parser.error(f"the peers are not in {out / 'peers'}; `make bench` installs them")
    for name in ("resnet", "mlp"):
        if options[name] and not options[name].is_file():
            parser.error(f"{options[name]} does not exist")
        options[name] = (options[name] or out / f"{name}.pt").resolve()
    return rows, Setting(**options | {"out": out})


def main():
    rows, setting = parse()

    def write(name, text):
        with (setting.out / name).open("a", encoding="utf-8") as file:
            print(text, file=file)

    def say(text):
        print(text, flush=True)
        write("results.md", text)

    with Worker(setting) as worker:
        if set(rows) - OWN_MODELS:
            worker(train_missing, setting)
        rate = worker(multiply_rate, setting.size(2048, 64))
    say(
        f"\n{'REHEARSAL. ' * setting.tiny}{datetime.now():%Y-%m-%d %H:%M}, "
        f"torch {torch.__version__}, {setting.threads} threads, load {os.getloadavg()[0]:.1f}, "
        f"{rate / 1e9:.0f} GFLOP/s.\n{HEADER}"
    )
    failed = []
    for name in rows:
        try:
            for row in ROWS[name](setting):
                say("\n".join(lines(row, rate)))
                write("results.jsonl", json.dumps(asdict(row) | {"rate": rate}))
        except Exception:  # The other rows are still worth having.
            traceback.print_exc()
            failed.append(name)
    if failed:
        raise SystemExit(f"These rows failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
