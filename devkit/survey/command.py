"""Builds each diffusion model and VAE of the host's, small and seeded, and prints what Kiln makes of it."""

import argparse
import fnmatch
import gc
import logging
import os
import sys
import tempfile
import traceback
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence

from devkit.meter import TOLERANCE
from devkit.paths import import_kiln
from devkit.survey import catalogue
from devkit.survey.measure import Result, measure

TARGET = 0.95
_ROW = "{:<28} {:>9} {:>9} {:>8} {:>10}  {}"
_HEAD = _ROW.format("", "in graphs", "call-outs", "error", "compiles", "looks ahead")
_KEY = "The share is of one step, or of decoding and encoding. Compiles are at each prompt length and size in turn."


def lines(name: str, result: Result) -> Iterator[str]:
    looks = "no" if result.stops is None else "stops" if result.stops else "to the end"
    compiles = " ".join(f"{count:>2}" for count in result.compiles)
    yield _ROW.format(name, f"{result.share:.1%}", result.call_outs, f"{result.error:.0e}", compiles, looks)
    blocks = defaultdict(list)
    for block, reason in result.reasons.items():
        blocks[reason].append(block)
    for reason, (first, *more) in blocks.items():
        yield f"    {first}{f' and {len(more)} more' if more else ''}: {reason}"
    yield from (f"    {stop}" for stop in result.stops or ())


def survey(patterns: Sequence[str], sizes: int = 3, shows_tracebacks: bool = False) -> bool:
    """Returns whether all that has a recipe ran, and gave eager's result."""
    rows = catalogue.rows()
    chosen = [[name for name in rows if fnmatch.fnmatchcase(name.lower(), each.lower())] for each in patterns or "*"]
    if not all(chosen):
        sys.exit(f"Nothing is called {patterns[chosen.index([])]}. The names are: {', '.join(rows)}.")
    results, failed = {}, []
    print(_KEY, _HEAD, sep="\n")
    for name in dict.fromkeys(name for names in chosen for name in names):
        if isinstance(row := rows[name], str):
            print(f"{name:<28} {row}")
            continue
        try:
            results[name] = measure(catalogue.build(row), sizes)
        except Exception as error:
            failed.append(name)
            print(f"{name:<28} does not build or run: {type(error).__name__}: {error}".splitlines()[0], flush=True)
            if shows_tracebacks:
                traceback.print_exc()
        else:
            print(*lines(name, results[name]), sep="\n", flush=True)
    wrong = [name for name, each in results.items() if not each.error < TOLERANCE]
    again = [name for name, each in results.items() if each.compiles[-1]]
    print(f"\n{len(results)} measured.")
    for title, names in {
        "Did not build or run": failed,
        "Differ from eager": wrong,
        f"Under {TARGET:.0%} in graphs": [name for name, each in results.items() if each.share < TARGET],
        **({"Compile at a third size": again} if sizes == 3 else {}),
        "Looking ahead stops": [name for name, each in results.items() if each.stops],
    }.items():
        print(f"{title}: {', '.join(names) or 'none'}.")
    return not (failed or wrong)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python dev.py families", description=__doc__)
    parser.add_argument("names", nargs="*", help="classes of comfy.supported_models, or patterns such as 'vae:*'")
    parser.add_argument("--sizes", type=int, choices=(1, 2, 3), default=3, help="how many; the second takes longest")
    parser.add_argument("--tracebacks", action="store_true", help="of what does not build or run")
    options = parser.parse_args()
    # What is counted must not depend on timings, or on a build that no run has asked for.
    for name, value in {"KILN_BACKEND": "interpreter", "KILN_PREBUILD": "0", "KILN_DISABLE": "never-slower"}.items():
        os.environ.setdefault(name, value)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(KILN_CACHE_DIR=folder, KILN_KEY_FILE=os.path.join(folder, "key"))
        import_kiln()
        catalogue.rows()
        # Freeing the cache collects garbage, and would go through all objects of the libraries.
        gc.freeze()
        has_passed = survey(options.names, options.sizes, options.tracebacks)
        gc.unfreeze()
    sys.exit(0 if has_passed else 1)


if __name__ == "__main__":
    main()
