"""Prints how much the suite covers on the Keras at hand, and what it skips."""

from tests.parity import catalog
from tests.parity.skips import EAGER_ONLY, SKIPS, skip_for
from tftrain.compat import KERAS_3


def counts(kind):
    cases = catalog.kept(kind)
    comparisons = sum(len(pack.ways) for pack, _ in catalog.packs(kind))
    return len({case.name for case in cases}), len(cases), len(kind.cases) - len(cases), comparisons


def main():
    table = {kind.name: counts(kind) for kind in catalog.KINDS}
    table["total"] = tuple(map(sum, zip(*table.values(), strict=True)))
    for name, row in {f"Keras {3 if KERAS_3 else 2}": ("subjects", "cases", "skipped", "tests"), **table}.items():
        print(f"{name:<14}", *(f"{cell:>8}" for cell in row))
    print("\nSkipped:")
    for skip in SKIPS:
        if cases := [str(case) for _, case in catalog.skipped(skip)]:
            print(f"- {'; '.join(cases) if len(cases) < 7 else f'{len(cases)} cases like {cases[0]}'}: {skip.reason}")
    for kind in catalog.KINDS:
        for name, skip in {case.name: skip_for(kind, case, EAGER_ONLY) for case in kind.cases}.items():
            if skip:
                print(f"- {name} in a graph: {skip.reason}")


if __name__ == "__main__":
    main()
