"""Tries three fixes for a failing test at once."""

from kosa8 import Candidate, ExecResult, Sandbox

TEST = '. ./price.sh && [ "$(total 3 4)" = 12 ]'


def source(operator: str) -> str:
    return f"total() {{ echo $(($1 {operator} $2)); }}\n"


def fix(label: str, operator: str) -> Candidate:
    def attempt(branch: Sandbox) -> ExecResult:
        branch.filesystem.write("price.sh", source(operator))
        return branch.exec("sh test.sh", timeout_seconds=60)

    return Candidate.call(label, attempt)


with Sandbox.create() as sb:
    sb.filesystem.write("price.sh", source("+"))
    sb.filesystem.write("test.sh", TEST)
    print("before: exit", sb.exec("sh test.sh").exit_code)

    result = sb.explore(
        [fix("subtract", "-"), fix("multiply", "*"), fix("divide", "/")],
        # A function is ok when it returns, so the test's result has to come into the score.
        score_fn=lambda branch, outcome: float(outcome.ok and outcome.value.ok),
    )
    print(result.table(), end="")
    if result.winner is None:
        raise SystemExit("no fix passed")
    with result.winner as winner:
        best = result.outcomes[0]
        print("winner:", best.label, "changed", best.files_changed[0].path)
        print(winner.filesystem.read("price.sh"), end="")
