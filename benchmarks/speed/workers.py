"""Two workers beside one, on the same backlog."""

from collections import defaultdict
from statistics import median

from benchmarks.speed.contenders import contenders
from benchmarks.speed.measuring import Row, Run, taking_turns


def measure(run: Run) -> list[Row]:
    workload, copies, rounds = run.workloads.support, range(run.size(8, 1)), defaultdict(list)
    with contenders("one", "two") as groups:
        groups[0].start_ctxstream()
        groups[1].start_ctxstream().start_ctxstream()
        for group in groups:
            group.drain(workload.turns(*(f"warm-{copy}" for copy in copies)))
        for number, group in taking_turns(groups, run.size(3, 1)):
            turns = workload.turns(*(f"{number}-{copy}" for copy in copies))
            rounds[len(group.workers)].append(group.drain(turns))
    rows = [
        {
            "workers": count,
            "turns": len(turns),
            "turns_per_second": len(turns) / median(each.seconds for each in drained),
            "cpu_us": median(sum(each.cpu_seconds) for each in drained) / len(turns) * 1e6,
            "busiest_share": median(max(each.cpu_seconds) / sum(each.cpu_seconds) for each in drained),
        }
        for count, drained in rounds.items()
    ]
    return [row | {"times_one": row["turns_per_second"] / rows[0]["turns_per_second"]} for row in rows]
