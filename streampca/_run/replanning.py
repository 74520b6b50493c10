"""Plans that follow from others: resumed, repeated, or with nothing left to read."""

from dataclasses import replace

from streampca._errors import PlanError, size_text
from streampca._run.plan import Plan, Resources


def resumed(stored: Plan, fresh: Plan, resources: Resources, checkpoint: str) -> Plan:
    """Keep the order of every sum, but fetch and cache as suits the machines that go on."""
    plan = _within_memory(stored, resources, checkpoint)
    old, new = plan._schedule, fresh._schedule
    assert old is not None and new is not None
    on_disk = 0 if old.cached_bytes else new.share_on_disk
    schedule = old._replace(ahead_bytes=new.ahead_bytes, share_on_disk=on_disk)
    return replace(plan, _schedule=schedule, _warnings=fresh._warnings)


def _within_memory(plan: Plan, resources: Resources, checkpoint: str) -> Plan:
    """Give up the cache, and then threads, if the memory limit is lower than it was."""
    schedule = plan._schedule
    assert schedule is not None
    if resources.memory >= min(plan.memory_limit, plan.peak_bytes):
        return plan
    if schedule.cached_bytes and schedule.whole_partition.reads == 1:
        plan = replace(plan, peak_bytes=plan.peak_bytes - schedule.cached_bytes)
        schedule = schedule._replace(cached_bytes=0)
    running = min(schedule.threads, schedule.whole_partition.tasks)
    for threads in [running] if resources.workers else range(running, 0, -1):
        peak = plan.peak_bytes - (running - threads) * plan.peak_task_bytes
        peak = peak if resources.workers else max(peak, plan.peak_driver_bytes)
        if peak <= resources.memory:
            return replace(plan, peak_bytes=peak, _schedule=schedule._replace(threads=threads))
    raise PlanError(
        f"The checkpoint {checkpoint} was planned with more memory, and going on "
        f"from it needs {size_text(peak)}, and memory_limit is {size_text(resources.memory)}. "
        "Raise the limit, or remove the checkpoint to start afresh within it."
    )


def after_a_read(plan: Plan, n_bytes: int, purpose: str) -> Plan:
    return replace(
        plan,
        reason=f"{plan.reason}; {purpose}",
        passes=plan.passes + 1,
        likely_passes=plan.likely_passes + 1,
        bytes_read=plan.bytes_read + n_bytes,
    )


def with_more_samples(plan: Plan, joint: Plan) -> Plan:
    """Return the plan of a read that also takes samples which are not fitted."""
    return replace(
        joint, reason=plan.reason, n_samples=plan.n_samples, n_components=plan.n_components
    )


def repeated(
    one: Plan, most: tuple[int, int], usual: tuple[int, int], k: int, purpose: str
) -> Plan:
    """Each count is that of the fits, and of the reads beside them."""
    assert one._schedule is not None
    passes, likely_passes = one.passes, one.likely_passes
    if not one._schedule.is_read_once:
        passes, likely_passes = most[0] * passes + most[1], usual[0] * likely_passes + usual[1]
    return replace(
        one,
        reason=f"{one.reason}; {purpose}",
        n_components=k,
        passes=passes,
        likely_passes=likely_passes,
        bytes_read=one.bytes_read * passes // one.passes,
        tasks=sum(most) * one.tasks,
        seconds=sum(usual) * one.seconds,
    )


def of_statistics(solver: str, shape: tuple[int, int], k: int, peak: int, limit: int) -> Plan:
    reason = "the statistics hold all that it needs"
    return Plan(solver, reason, *shape, k, 0, 0, 0, 0, peak, peak, limit)
