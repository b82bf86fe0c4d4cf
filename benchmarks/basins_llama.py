"""Time and memory of weight matching on a pretrained Llama and a shuffled, fine-tuned version.

python benchmarks/basins_llama.py TEXT_FILE
"""

import resource
import sys
import time

import torch

import basinscope as bs
from basinscope.basins.symmetry.permutations import permute, shuffled
from basinscope.basins.symmetry.symmetries import derive
from basinscope.basins.traced_passes import batches_of, traced
from basinscope.integrations.hub.objectives import hub_objective
from basinscope.integrations.hub_models import hub_weights
from basinscope.objective.landscape import landscape_of

MODEL = "HuggingFaceTB/SmolLM2-135M"


def main(text: str) -> None:
    objective = hub_objective(MODEL, text, tokens=2048)
    tuned = landscape_of(objective).point(hub_weights(f"{MODEL}-Instruct", like=objective.model))
    symmetries = derive(
        [traced(landscape_of(objective).differentiable(), batches_of(objective, 1)[0])]
    )
    orders = shuffled(symmetries.groups, torch.Generator().manual_seed(0))
    mixed = permute(tuned, symmetries.blocks, orders)
    began = time.process_time()
    aligned = bs.align(objective, None, mixed, continuous=False)
    print(f"CPU time: {time.process_time() - began:.0f} s")
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GiB")
    print("order recovered:", all(aligned[name].to(t).equal(t) for name, t in tuned.items()))
    print(aligned.result.drop_vars(["group", "fixed"]).drop_attrs())


if __name__ == "__main__":
    main(sys.argv[1])
