"""Chooses the one job that is charged for a ResourceClaim's GPUs, when several jobs name it.

The others run beside it with no GPUs of their own, and one takes over the charge when it leaves.
"""

from itertools import chain

from muster.kubernetes.dra.claims import ClaimKey, Payer
from muster.kubernetes.dra.jobs import terms_of
from muster.kubernetes.state.tracked import Tracked
from muster.kubernetes.tracking.registry import Registry


class SharedClaims:
    def __init__(self, registry: Registry) -> None:
        self._registry, self._index = registry, registry.index
        self._payers = self._index.reader.surroundings.claims.payers
        self._users: dict[ClaimKey, dict[Tracked, None]] = {}  # The first is the payer.

    def note(self, tracked: Tracked) -> None:
        """Call this before a workload is examined, and after."""
        workload = tracked.workload
        for group in workload.groups:
            for claim in group.template.spec.resource_claims:
                if claim.resource_claim_name:
                    key = workload.metadata.namespace, claim.resource_claim_name
                    users = self._users.setdefault(key, {})
                    users[tracked] = None
                    payer = next(iter(users))
                    settled = payer.run or (not tracked.run and self._could_start(payer))
                    if tracked is payer or not settled:
                        self._choose(key)
                    elif not _is_user(tracked):
                        del users[tracked]

    def _choose(self, key: ClaimKey) -> None:
        users = list(filter(_is_user, self._users.pop(key)))
        before = self._payers.pop(key, None)
        if not users:
            return
        able = chain((each for each in users if each.run), filter(self._could_start, users))
        payer = next(able, users[0])
        self._users[key] = dict.fromkeys((payer, *users))
        run, mark = payer.run, payer.admission
        terms = terms_of(payer.spec) if run and payer.spec and not run.stopping else None
        self._payers[key] = Payer(payer.workload.id, terms)
        if before == self._payers[key]:
            return
        if run and mark and before and before.job != payer.workload.id:
            adopt = self._registry.adopt
            if new := adopt(payer, run.slots, mark.started, mark.run, run.ready, run.stopping):
                payer.run = run  # Only its size in the core has changed.
                run.placement = new.placement
                payer.admission, payer.mark = mark, mark.encode()
        for each in users:
            each.edited = True
            self._index.touch(each)

    def _could_start(self, tracked: Tracked) -> bool:
        spec, scheduler = tracked.spec, self._registry.host.scheduler
        if not (spec and self._registry.holds(tracked)):
            return False
        return not (spec.held or scheduler.refusal(spec))


def _is_user(tracked: Tracked) -> bool:
    return bool(tracked.run) or not (tracked.over or tracked.gone)
