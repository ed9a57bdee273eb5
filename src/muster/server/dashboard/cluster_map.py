"""Every node with the team and tier of each job on it, encoded once for all who watch."""

from muster.server.dashboard.timeline import maintenance
from muster.server.reading import answers
from muster.server.scheduling.engine import Engine


async def encode_map(engine: Engine) -> bytearray:
    engine.decide()
    scheduler = engine.scheduler
    drains: dict[str, dict[str, object]] = {}
    for window in await maintenance(engine):
        for name in window.pop("nodes"):
            drains.setdefault(name, window)
    booked: dict[str, list[object]] = {}
    for each in scheduler.bookings(engine.now()):
        for name in each.nodes:
            booking = each.booking
            booked.setdefault(name, []).append((booking.team, booking.start, booking.end))
    nodes = (
        {
            "name": view.spec.name,
            "path": view.spec.path,
            "gpu_class": view.spec.gpu_class,
            "gpus": view.spec.gpus,
            "free": view.free,
            "health": "quarantined" if view.quarantined else view.spec.health,
            "unhealthy": view.spec.unhealthy_gpus,
            "rented": bool(view.spec.rental),
            "outside": max(0, view.outside - view.spec.unhealthy_gpus),
            "drain": drains.get(view.spec.name),
            "booked": booked.get(view.spec.name, ()),
            "held_for": view.held_for,
            "jobs": [
                (name, job.spec.team, job.tier, gpus)
                for name, gpus in view.jobs.items()
                if gpus and (job := scheduler.job(name))
            ],
        }
        for view in scheduler.each_node()
        if view.spec.gpus
    )
    return await answers.listing(engine.slices, "nodes", nodes, topology=engine.policy.topology)
