"""Keeps work that cannot be recalled from stranding guaranteed GPUs by taking their CPU or memory.

A free GPU is stranded once its node has too little of either left to go with it. Such GPUs count as
protected use of the teams that strand them, so they must fit their guarantee or the shared pool.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from weakref import WeakKeyDictionary

from muster.core import tuning
from muster.core.api.model import JobSpec, NodeSpec, Tier
from muster.core.api.policy import SchedulingPolicy
from muster.core.api.reasons import Reason
from muster.core.placement.fit import place
from muster.core.quota.limits import more_of_the_pool
from muster.core.state import Account, Bucket, Job, Load, Need, Node, Plugin, Shape, State
from muster.core.state.loads import gpus_in, mask, pod_load
from muster.core.state.shape import CPU, MEMORY

Use = tuple[float, float, float]
"""GPUs, and the parts of a node's CPU and memory."""
NOTHING: Use = (0, 0, 0)
ROUNDING = 1e-9


def stranded(node: Node, *uses: Use) -> float:
    gpus, cpu, memory = map(sum, zip(NOTHING, *uses, strict=True))
    served = node.spec.gpus * max(0, 1 - max(cpu, memory)) / tuning.LEAST_BESIDE_A_GPU
    return max(0, node.spec.gpus - gpus - served)


def excess(node: Node, use: Use) -> float:
    """By how many GPUs' worth its part of the CPU or memory exceeds its part of the GPUs."""
    return max(0, max(use[1:]) * node.spec.gpus - use[0] - ROUNDING)


class StrandingPlugin(Plugin):
    def __init__(self, state: State) -> None:
        super().__init__(state)
        self._counted = False  # Whether any node with GPUs states its CPU or memory.
        self._kinds: dict[Node, int] = {}  # One of each kind of such nodes, and all that are alike.
        self._unrationed: set[str] = set()  # Where there are guarantees, they decide instead.
        self._shapes: WeakKeyDictionary[Shape, bool] = WeakKeyDictionary()
        self._heavy: dict[Job, None] = {}  # Only where one of these runs can a GPU be stranded.

    def meet_node(self, spec: NodeSpec) -> None:
        if not self._counted and spec.gpus and (spec.cpu_millis or spec.memory_bytes):
            self._counted = True
            self.meet_policy(self.state.policy)

    def meet_policy(self, policy: SchedulingPolicy) -> None:
        if self._counted and any(any(t.guarantee.values()) for t in policy.teams.values()):
            self.enable()

    def survey(self) -> None:
        cluster, kinds = self.state.cluster, defaultdict(list)
        for node in cluster.each(cluster.owned):
            if (spec := node.spec).gpus and (spec.cpu_millis or spec.memory_bytes):
                kinds[spec.gpu_class, spec.gpus, spec.cpu_millis, spec.memory_bytes].append(node)
        self._kinds = {alike[0]: mask(alike) for alike in kinds.values()}
        teams = self.state.policy.teams.values()
        rationed = {name for team in teams for name, n in team.resources.guarantee.items() if n}
        self._unrationed = {name for name in (CPU, MEMORY) if name.lower() not in rationed}
        self._shapes.clear()
        self._heavy = {j: None for j, run in cluster.running().items() if self._is_heavy(run.shape)}

    def _use(self, load: Load, times: int = 1) -> Use:
        spec, extras = load[0].spec, {name: n for name, n in load[2] if name in self._unrationed}
        cpu = extras.get(CPU, 0) / (spec.cpu_millis or math.inf)
        memory = extras.get(MEMORY, 0) / (spec.memory_bytes or math.inf)
        return times * gpus_in(load), times * cpu, times * memory

    def _is_heavy(self, shape: Shape) -> bool:
        if shape not in self._shapes:
            self._shapes[shape] = any(
                excess(node, self._use(pod_load(need, node)))
                for need in shape.needs
                for node in self._kinds
                if node.spec.gpu_class == shape.gpu_class or not (need.gpus or need.part)
            )
        return self._shapes[shape]

    def job_changed(self, job: Job) -> None:
        if job.run and self._is_heavy(job.run.shape):
            self._heavy[job] = None
        else:
            self._heavy.pop(job, None)

    def validate_shape(self, spec: JobSpec, shape: Shape, interruptible: bool) -> Reason | None:
        if interruptible or not self._is_too_heavy(spec, shape):
            return None
        account = self.state.ledger.account_for(spec, shape.gpu_class)
        guaranteed = 0 < shape.gpus <= account.firm_in_line()
        return None if guaranteed else StrandsTooMany(spec.team)

    def _is_too_heavy(self, spec: JobSpec, shape: Shape) -> bool:
        """Whether it would strand more than its team may hold, even on the empty cluster."""
        if not (shape.possible and self._is_heavy(shape)):
            return False
        empty, barred = self.state.empty, 0
        for account, gpus in self._accounts(spec, shape):
            room = account.firm_in_line() + account.pool.shared(healthy=True)
            barred |= self._barred(shape, account, max(0, room - gpus), {})
        return bool(barred) and not place(empty, shape, empty.owned & ~barred)

    def usable(self, bucket: Bucket) -> int:
        heavy, barred = self._is_heavy(bucket.shape), 0
        if not (heavy or self._heavy) or bucket.exempt or not self._would_hold(bucket):
            return -1
        for account, gpus in self._accounts(bucket.head.spec, bucket.shape):
            charges, holding = self._charges(bucket, account)
            if not (heavy or charges):
                continue
            if account not in charges and (
                bucket.interruptible or self._is_too_heavy(bucket.head.spec, bucket.shape)
            ):
                continue  # A job that was accepted may always run as its team's only heavy one.
            if bucket.interruptible:
                charges[account] += account.staying_total - account.staying_protected
            spare = _room(account, charges) - gpus
            spare = spare if charges else max(0, spare)  # GPUs alone are for quota to judge.
            if spare >= bucket.shape.pods * max(n.spec.gpus for n in self._kinds) * heavy:
                continue
            cluster = self.state.cluster
            for node in cluster.each(cluster.of_class(account.pool.gpu_class) if heavy else 0):
                if (node.jobs or node.claims) and node not in holding:
                    holding[node] = [use for _, use in self._holding(node, bucket)]
            barred |= self._barred(bucket.shape, account, spare, holding)
        return ~barred

    claimable = usable

    def permit(self, bucket: Bucket) -> Reason | None:
        cluster, usable = self.state.cluster, self.usable(bucket)
        if usable == -1 or place(cluster, bucket.shape, cluster.owned & usable):
            return None
        fits = place(cluster, bucket.shape, cluster.owned)
        return WouldStrand(bucket.account.team) if fits else None

    explain = permit

    def _would_hold(self, bucket: Bucket) -> bool:
        account = bucket.account
        if not bucket.interruptible or account.entitles(bucket.gpus, True):
            return True
        if bucket.claimants and 0 < account.staying_total <= account.guarantee:
            return True  # A claimant is counted already.
        other = account.pool.other_quota
        return bool(other and other.entitles(bucket))

    def _accounts(self, spec: JobSpec, shape: Shape) -> Iterator[tuple[Account, float]]:
        """Its account and GPUs in each class that it may touch, where others have guarantees."""
        anywhere = not all(need.gpus or need.part for need in shape.needs)
        for name in dict.fromkeys(node.spec.gpu_class for node in self._kinds):
            if anywhere or name == shape.gpu_class:
                account = self.state.ledger.account_for(spec, name)
                if account.pool.guaranteed > account.firm_in_line():
                    yield account, shape.gpus * (name == shape.gpu_class)

    def _holding(self, node: Node, bucket: Bucket) -> Iterator[tuple[JobSpec, Use]]:
        """What no other team can recall from a node, and the bucket's job would not displace."""
        for job, load in node.jobs.items():
            if (run := job.run) and run.notice and run.notice.claim.bucket is bucket:
                yield job.spec, self._use(load)  # A start elsewhere would spare it.
            elif run and not run.leaving:
                displaced = run.account.team == bucket.account.team and not bucket.interruptible
                if not job.interruptible or (
                    not displaced and run.account.tier(job) is Tier.GUARANTEED
                ):
                    yield job.spec, self._use(load)
        for claim in node.claims:
            if not claim.bucket.interruptible:
                yield from ((claim.job.spec, self._use(e)) for e in claim.loads if e[0] is node)

    def _charges(
        self, bucket: Bucket, account: Account
    ) -> tuple[dict[Account, float], dict[Node, list[Use]]]:
        """The GPUs of its class that each account strands, and what holds the nodes in question."""
        state, gpu_class = self.state, account.pool.gpu_class
        loads = [load for job in self._heavy if job.run for load in job.run.loads]
        loads += [load for c in state.claims if self._is_heavy(c.bucket.shape) for load in c.loads]
        charges: dict[Account, float] = defaultdict(float)
        holding = {}
        for node in dict.fromkeys(load[0] for load in loads):
            spec = node.spec
            full = node.free <= 0 and node.protected_jobs == len(node.jobs) and not node.claims
            if full or spec.gpu_class != gpu_class or spec.rental:
                continue
            held = list(self._holding(node, bucket))
            holding[node] = uses = [use for _, use in held]
            if (gpus := stranded(node, *uses)) > ROUNDING:
                blame = [(job, more) for job, use in held if (more := excess(node, use))]
                for job, more in blame:
                    share = more / sum(each for _, each in blame)
                    charges[state.ledger.account_for(job, gpu_class)] += gpus * share
        return charges, holding

    def _barred(
        self, shape: Shape, account: Account, spare: float, holding: dict[Node, list[Use]]
    ) -> int:
        """The nodes on which a pod could strand more than its part of so many GPUs."""
        gpu_class, known, barred = account.pool.gpu_class, mask(list(holding)), 0
        samples = [(node, node.bit, uses) for node, uses in holding.items()]
        samples += [(node, alike & ~known, []) for node, alike in self._kinds.items()]
        for node, alike, uses in samples:
            for need in shape.needs if node.spec.gpu_class == gpu_class else ():
                if self._strands(node, need, uses) > spare / shape.pods + ROUNDING:
                    barred |= alike & need.allowed
        return barred

    def _strands(self, node: Node, need: Need, uses: list[Use]) -> float:
        """The most that each such pod adds, which is when as many as fit are placed together."""
        load = pod_load(need, node)
        gpus, cpu, memory = self._use(load)
        largest = max(gpus / (node.spec.gpus or 1), cpu, memory, ROUNDING)
        pods = max(1, min(need.pods, int(1 / largest + ROUNDING)))
        return (stranded(node, *uses, self._use(load, pods)) - stranded(node, *uses)) / pods


def _room(account: Account, charges: dict[Account, float]) -> float:
    """How many more GPUs it may protect, in its guarantees and then in the shared pool."""
    pool = account.pool
    taken = more_of_the_pool(charges)
    flooded = more_of_the_pool(charges | {account: charges.get(account, 0) + pool.guaranteed})
    return pool.guaranteed - (flooded - taken) + max(0, pool.shared() - pool.beyond - taken)


class WouldStrand(Reason, frozen=True):
    team: str
    says = (
        "Jobs that take most of a node's CPU or memory leave its other GPUs unusable, so those "
        "count as theirs. Counted so, this job fits neither team {team}'s guarantee nor the shared "
        "pool, and the rest is guaranteed to other teams."
    )
    tip = "Ask for less CPU and memory for each GPU, or wait for such a job to end."


class StrandsTooMany(Reason, frozen=True):
    team: str
    says = (
        "This job is not interruptible, and takes so much of a node's CPU or memory that it leaves "
        "more GPUs unusable than team {team}'s guarantee and the shared pool hold together."
    )
    tip = "Mark it interruptible, or ask for less CPU and memory."
