"""A parent's guarantee, which the teams under it may claim for as long as it is unused."""

from collections.abc import Iterator, Mapping
from heapq import merge

from muster.core.api.policy.teams import Team, lineage, peak_guarantee
from muster.core.state.records import RANKS, Account, Claim, Cover, Job, Pool, cover_rank

_PROTECTED, _INTERRUPTIBLE = range(RANKS // 2), range(RANKS // 2, RANKS)
Room = dict[Account, float]
"""What is left of each guarantee."""
Sources = dict[Job | Claim, list[Account]]
"""The guarantees that cover each piece of work."""


def link_heirs(teams: Mapping[str, Team], pool: Pool) -> None:
    """Set each account's `parent`, `heirs` and `estate`, and count protected use afresh."""
    accounts = pool.accounts.values()
    # A guarantee that is for some work only stays with its team.
    giving = {
        name
        for name, team in teams.items()
        if not team.guarantee_for and peak_guarantee([team], pool.gpu_class)
    }
    for account in accounts:
        above = (name for name in lineage(teams, account.team)[1:] if name in giving)
        account.parent = next((pool.accounts[name] for name in above), None)
        account.heirs, account.estate = [], None
    for account in accounts:
        if account.parent:
            account.parent.heirs.append(account)
            top = account.line()[-1]
            top.estate = account.estate = top.estate or Inheritance(top)
            account.estate.accounts.append(account)
    for account in sorted(accounts, key=lambda account: -len(account.line())):
        account.drawn = sum(heir.over() for heir in account.heirs)
    pool.beyond = sum(account.over() for account in accounts if not account.parent)


class Inheritance:
    """The accounts under one guarantee. A job draws on its own team's first, then upwards."""

    def __init__(self, top: Account) -> None:
        self.accounts = [top]
        self._own: dict[tuple[Account, range], Cover] = {}
        self._by_rank: dict[int, Sources] = {}
        self._passed_up: dict[tuple[Account, bool], float] = {}

    def changed(self, account: Account) -> None:
        self._by_rank, self._passed_up = {}, {}
        self._own.pop((account, _PROTECTED), None)
        self._own.pop((account, _INTERRUPTIBLE), None)

    def entitles(self, account: Account, gpus: float, interruptible: bool) -> bool:
        if interruptible:
            own = account.guarantee - account.staying_total - self._from_heirs(account, True)
            return gpus <= max(own, self._unused(account))
        above = account.line()[1:]
        room = max(0, account.firm - account.staying_protected - self._from_heirs(account, True))
        room += sum(max(0, a.firm - a.staying_total - self._from_heirs(a, True)) for a in above)
        return gpus <= room

    def _unused(self, account: Account) -> float:
        left = (a.guarantee - a.staying_total - self._from_heirs(a, False) for a in account.line())
        return sum(max(0, gpus) for gpus in left)

    def _from_heirs(self, account: Account, protected: bool) -> float:
        """What the teams under it will use beyond their own guarantees, once notices run out."""
        if (key := (account, protected)) not in self._passed_up:
            beyond = (
                self._from_heirs(heir, protected)
                + (heir.staying_protected - heir.firm if protected else _over_guarantee(heir))
                for heir in account.heirs
            )
            self._passed_up[key] = sum(max(0, gpus) for gpus in beyond)
        return self._passed_up[key]

    def covers(self, account: Account, job: Job) -> bool:
        return self._sources(account, job) is not None

    def inherited(self, job: Job) -> list[Account]:
        """The teams above its own on whose guarantees a job runs."""
        rank = cover_rank(job)
        for own in self.accounts:
            if job in own.running[rank]:
                return [each for each in self._sources(own, job) or () if each is not own]
        return []

    def yields(self, job: Job, claimant: Account, gpus: float) -> bool:
        """What is inherited gives no cover against others who inherit it, once it is used up."""
        line = claimant.line()
        return any(a in line for a in self.inherited(job)) and gpus > self._unused(claimant)

    def _sources(self, account: Account, job: Job) -> list[Account] | None:
        rank = cover_rank(job)
        if not (run := account.running[rank].get(job)) or run.leaving:
            return None
        if not account.heirs and account.staying_total <= account.guarantee:
            return [account]
        if rank not in self._by_rank:
            self._by_rank[rank] = self._cover(rank)
        if self._own[account, _INTERRUPTIBLE if job.interruptible else _PROTECTED].holds(job):
            return [account]
        return self._by_rank[rank].get(job)

    def _cover(self, wanted: int) -> Sources:
        """Cover for the work of one rank that its own team's guarantee does not hold.

        Protected jobs go first, since the GPUs that they hold can cover nobody else.
        """
        room = {account: account.guarantee for account in self.accounts}
        for rank in range(wanted + 1):
            ranks = _PROTECTED if rank in _PROTECTED else _INTERRUPTIBLE
            if rank == ranks.start:
                own = {each: self._own_cover(each, ranks, room[each]) for each in self.accounts}
                room = {account: cover.unused for account, cover in own.items()}
            sources: Sources = {}
            beyond = [(account, cover) for account, cover in own.items() if cover.left_over[rank]]
            if ranks is _PROTECTED and rank < wanted:  # They take as much in any order.
                for account, cover in beyond:
                    _draw(account.line(), cover.left_over[rank], room)
            elif beyond:
                for _, work, line, gpus in merge(*(_left_over(*b, rank, room) for b in beyond)):
                    if gpus <= sum([room[each] for each in line]):
                        sources[work] = _draw(line, gpus, room)
                    elif ranks is _PROTECTED:
                        _draw(line, gpus, room)
        return sources

    def _own_cover(self, account: Account, ranks: range, gpus: float) -> Cover:
        cover = self._own.get((account, ranks))
        if not cover or cover.gpus != gpus:
            cover = self._own[account, ranks] = account.cover(ranks, gpus)
        return cover


def _left_over(
    account: Account, cover: Cover, rank: int, room: Room
) -> Iterator[tuple[tuple[bool, int], Job | Claim, list[Account], float]]:
    """Its runs and claimants in the order of cover, for as long as they could get any."""
    line = account.line()
    if not any(map(room.get, line)):
        return
    for job, run in account.running[rank].items():
        if not (job in cover.others or run.leaving):
            yield (False, run.number), job, line, run.gpus
            if not any(map(room.get, line)):
                return
    for claim in sorted(account.coming[rank], key=lambda claim: claim.job.order):
        if claim not in cover.others:
            yield (True, claim.job.order), claim, line, account.coming[rank][claim]


def _draw(line: list[Account], gpus: float, room: Room) -> list[Account]:
    """Take so many GPUs from the nearest guarantees that have any left, and return those."""
    sources = []
    for account in line:
        if gpus and (left := room[account]):
            taken = left if left < gpus else gpus
            room[account], gpus = left - taken, gpus - taken
            sources.append(account)
    return sources


def _over_guarantee(account: Account) -> float:
    return account.staying_total - account.guarantee
