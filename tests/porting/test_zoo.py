"""A seeded few of `scripts/zoo`."""

import random

from tests.harness import run_ranks

# The exceptions in docs/reference/compatibility.md.
WITH_CUTS = [
    f"transformers/{name}"
    for name in ("deberta-v2", "longformer", "llava", "wav2vec2-ctc", "switch_transformers")
]


def judges(rank):
    from tests.zoo.compare import judge
    from tests.zoo.models import MODELS

    for library in ("transformers", "timm"):
        name = random.Random(0).choice(
            [name for name in MODELS if name.startswith(f"{library}/") and name not in WITH_CUTS]
        )
        outcome = judge(MODELS[name])
        assert outcome.verdict.startswith("same") and outcome.is_one_graph and outcome.replays, (
            name,
            outcome,
        )


def test_models_of_other_libraries_train_as_in_eager_in_one_graph():
    run_ranks(judges, 1, join=False)
