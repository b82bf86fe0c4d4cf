"""`python -m benchmarks.calibration [PART [OPTIONS]]` runs one part, or else each in turn."""

import runpy
import sys

PARTS = "intervals", "gains", "sharper", "largest", "problems"

chosen, options = sys.argv[1:2], sys.argv[2:]
if chosen and chosen[0] not in PARTS:
    sys.exit(f"{chosen[0]!r} is no part of the calibration. Choose from: {', '.join(PARTS)}.")
for part in chosen or PARTS:
    sys.argv = [part, *options]
    runpy.run_module(f"{__package__}.{part}", run_name="__main__", alter_sys=True)
