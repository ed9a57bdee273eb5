"""How a team stands to its fair share: what its priorities count for, and what it is owed."""

from muster.core import tuning
from muster.core.api.model import Priority
from muster.core.state import Account, Bucket, Pool, State


def priority_among_teams(state: State, bucket: Bucket) -> Priority:
    """A team's priorities count against others until its `high` work outgrows its fair share."""
    priority, account, decay = bucket.priority, bucket.account, state.ledger.decay
    high, pool = account.high_usage, account.pool
    used = decay.score(high)
    if used <= tuning.FREE_HIGH * pool.installed * decay.lookahead or priority is Priority.CRITICAL:
        return priority
    # Nobody of a lower priority can take these GPUs back, so they are charged far ahead.
    ahead = tuning.HIGH_AHEAD * decay.lookahead
    used += ahead * account.staying_at(Priority.HIGH)
    share = account.fair_share * (decay.score(pool.usage) + ahead * pool.installed)
    if used < tuning.NEAR_SHARE * share:
        return priority
    return min(priority, Priority.NORMAL if used < tuning.PAST_SHARE * share else Priority.LOW)


def head_start(account: Account) -> float:
    """GPUs to leave out of its score. Large jobs win near ties, as scattered room is dear."""
    sizes = account.waiting_sizes
    return tuning.HEAD_START * account.fraction * sizes[-1] if sizes else 0


def has_smaller_waiting(state: State, account: Account, than: Bucket) -> bool:
    """Whether jobs of this account that stand level with the bucket would take its room."""
    for other in account.buckets:
        if other.gpus < than.gpus and other.priority >= than.priority and other.waiting:
            if other.priority is than.priority:
                return True
            if (
                other.priority is Priority.HIGH
                and priority_among_teams(state, other) <= than.priority
            ):
                return True
    return False


def owed(state: State, bucket: Bucket) -> float | None:
    """The GPUs that its team must gain to catch up in time with those whose jobs are smaller.

    Order alone cannot give it those, since small jobs take room before there is enough of it.
    It is below 0 for a team that is ahead, and None if no such team waits.
    """
    own = bucket.account
    rivals = {
        account.team: account
        for account in own.pool.accounts.values()
        if account.buckets
        and account.team != own.team
        and has_smaller_waiting(state, account, bucket)
    }
    return _shortfalls(state, [own, *rivals.values()])[0] if rivals else None


def behind(state: State, pool: Pool) -> set[str]:
    """Of the teams that have work waiting, those that are owed GPUs by the others."""
    teams = list({a.team: a for a in pool.accounts.values() if a.buckets}.values())
    return {a.team for a, short in zip(teams, _shortfalls(state, teams), strict=True) if short > 0}


def _shortfalls(state: State, teams: list[Account]) -> list[float]:
    past = state.ledger.decay.gpu_seconds
    paces = [past(team.usage) / tuning.CATCH_UP + team.usage.gpus for team in teams]
    level = sum(paces) / sum(team.weight for team in teams)
    return [level * team.weight - pace for team, pace in zip(teams, paces, strict=True)]
