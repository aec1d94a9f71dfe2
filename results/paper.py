"""The paper's PACS tables at full size, in order of worth: `python -m results.paper PACS OUT [NAME=VALUE…]`.

Every part gets one seed before any gets three. Stop it at any time; the same command resumes. A `NAME=VALUE` is a
keyword of `advstyle.reproduce`, such as `jobs=4` or `weights=FOLDER`.
"""

import sys
from pathlib import Path

import advstyle
from advstyle.settings.values import parse_pairs

PARTS = [
    ("table1", "resnet50,resnet50+advstyle"),  # the headline
    ("table1", "resnet18,resnet18+advstyle"),
    ("table1", "resnet??+dsu,resnet??+efdmix"),  # the nearest rivals
    ("leave-one-out", "none,advstyle"),
    ("table5", "*"),
    ("table1", "vgg16,vgg16+advstyle,jigen*,fact*"),
    ("table3", "*"),
    ("table1", "*"),
    ("leave-one-out", "*"),
    ("table4", "*"),
    ("figure5", "*"),
    ("figure4", "*"),
]

if __name__ == "__main__":
    data, out, *given = sys.argv[1:]
    for seeds in (1, 3):
        for study, rows in PARTS:
            options = {"keep_weights": False, **parse_pairs(",".join(given))}
            print(advstyle.reproduce(study, data, out=Path(out, study), rows=rows, seeds=seeds, **options), flush=True)
