"""Whether a job is too large for its quota, even with nothing else running."""

from muster.core.api.model import JobSpec
from muster.core.api.reasons import Reason
from muster.core.api.reasons.limits import FamilyPoolFull, LargerThanLimit
from muster.core.api.reasons.rejections import LargerThanCeiling, TooLargeToProtect
from muster.core.quota.limits import not_lent
from muster.core.state import Account, Shape
from muster.core.state.families import most_protected


def refusal(account: Account, spec: JobSpec, shape: Shape, interruptible: bool) -> Reason | None:
    gpus, gpu_class = shape.gpus, shape.gpu_class
    if gpus > account.ceiling:
        return LargerThanCeiling(spec.team, gpu_class, gpus, account.ceiling)
    if gpus > account.firm and not interruptible:
        firm = account.firm_in_line()
        pool = account.pool.shared(healthy=True)
        shared = max(0, pool - shape.spec.pool_margin)
        if gpus > firm + shared:
            margin = pool - shared
            return TooLargeToProtect(spec.team, gpu_class, gpus, firm, shared, margin)
    return _over_limits(account, spec, gpus, interruptible) if account.limited and gpus else None


def _over_limits(
    account: Account, spec: JobSpec, gpus: float, interruptible: bool
) -> Reason | None:
    pool, gpu_class = account.pool, account.pool.gpu_class
    for family in account.families:
        most = family.cap.most
        if gpus > most:
            return LargerThanCeiling(family.team, gpu_class, gpus, most)
        if not interruptible and gpus > most_protected(account, family):
            return FamilyPoolFull(family.team, gpu_class, gpus, most, family.peak)
    rules = pool.limits.applying(spec, gpu_class)
    below = [rule for rule in rules if rule.limit.ceiling.get(gpu_class, gpus) < gpus]
    if below and all(
        any(not rule.limit.hours or rule.limit.hours.covers(edge) for rule in below)
        for edge in pool.limits.edges or {0}
    ):
        rule = min(below, key=lambda rule: bool(rule.limit.hours))
        most, work = rule.limit.ceiling[gpu_class], rule.limit.work()
        return LargerThanLimit(rule.name, rule.whom(spec), work, gpu_class, gpus, most)
    if pool.lenders:
        emptied = {other: -other.used for other in pool.accounts.values()}
        return not_lent(account, gpus, emptied, pool.installed)
    return None
