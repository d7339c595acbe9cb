"""The zoo's output and its targets."""

HEADING = f"{'Model':34} {'Weights':16} {'Error':>7}  Compiles (train, val, other)  Cuts  Replays  Clock"
_COLUMNS = {
    "Models": lambda outcome: True,
    "Run": lambda outcome: outcome.runs,
    "Same in float32": lambda outcome: outcome.verdict == "same",
    "Same in float64": lambda outcome: outcome.verdict == "same in float64",
    "Wrong": lambda outcome: outcome.verdict == "wrong",
    "One graph": lambda outcome: outcome.is_one_graph,
    "Replay": lambda outcome: outcome.replays,
}


def line(name, outcome, seconds):
    compiles = ", ".join(map(str, outcome.compiles))
    figures = f"{outcome.error:7.2g}  {compiles:28} {outcome.cuts:4}  {'yes' if outcome.replays else 'no':7}"
    row = f"{name:34} {outcome.verdict:16} {figures if outcome.runs else '':51} {seconds:5.0f}s"
    return "\n    ".join([row, *(part for note in outcome.notes for part in note.splitlines())])


def totals(outcomes):
    groups = {}
    for name, outcome in outcomes.items():
        groups.setdefault(name.partition("/")[0], []).append(outcome)
    groups["All"] = list(outcomes.values())
    rows = [f"| Library | {' | '.join(_COLUMNS)} |", "|---" * (len(_COLUMNS) + 1) + "|"]
    for library, members in groups.items():
        rows.append(f"| {library} | {' | '.join(str(sum(map(has, members))) for has in _COLUMNS.values())} |")
    return "\n".join(rows)


def missed_targets(outcomes, replay=True, compiles=True):
    count = {name: sum(map(has, outcomes)) for name, has in _COLUMNS.items()}
    targets = {
        "none may be wrong": count["Wrong"] == 0,
        "95% must run": 100 * count["Run"] >= 95 * len(outcomes),
        "90% must be one graph": not compiles or 100 * count["One graph"] >= 90 * len(outcomes),
        "90% must replay": not replay or 100 * count["Replay"] >= 90 * len(outcomes),
    }
    return [f"Missed: {target}." for target, is_met in targets.items() if not is_met]
