"""Asks every node what it can hold and how fast it is, and times the links between them."""

from collections.abc import Collection, Iterator, Sequence
from itertools import combinations

from dllama.cluster.keeper import Keeper
from dllama.cluster.messages import ROOT_RANK, Describe, LinkMeasured, MeasureLink, Offer
from dllama.cluster.root_mesh import RootMesh
from dllama.models.spec import ModelSpec
from dllama.plan.survey import Capacity, Link, Speed, Survey

# For a node that gets no share, or while only memory is in question.
_ANY_SPEED, _ANY_LINK = Speed(1e10, 1e11), Link(1e-4, 1e8)


def untimed(capacities: Sequence[Capacity]) -> Survey:
    count = len(capacities)
    links = dict.fromkeys(combinations(range(count), 2), _ANY_LINK)
    return Survey(capacities, [_ANY_SPEED] * count, [0.0] * count, links)


class Surveyor:
    """Remembers what it timed, by name: a repair times only the nodes that are new to it."""

    def __init__(self, keeper: Keeper) -> None:
        self._keeper = keeper
        self._speeds: dict[str, tuple[Speed, float]] = {}  # and stalls
        self._links: dict[frozenset[str], Link] = {}

    @property
    def links(self) -> dict[frozenset[str], Link]:
        return dict(self._links)

    def forget(self, name: str) -> None:
        """It may come back on another link, or with other devices."""
        self._speeds.pop(name, None)
        self._links = {pair: link for pair, link in self._links.items() if name not in pair}

    def offers(self, mesh: RootMesh, spec: ModelSpec, timed: Collection[int] = ()) -> list[Offer]:
        """By rank. All measure at once, so nodes that share a machine show what each then gets."""
        names = mesh.names
        new = {rank for rank in timed if names[rank] not in self._speeds}
        for rank in mesh.connections:
            mesh.send(rank, Describe(spec, rank in new))
        own = self._keeper.offer(spec, ROOT_RANK in new)
        offers = [own, *(mesh.receive(rank, Offer) for rank in mesh.connections)]
        for name, offer in zip(names, offers, strict=True):
            if offer.speed:
                self._speeds[name] = offer.speed, offer.stall
        return offers

    def survey(
        self, mesh: RootMesh, capacities: Sequence[Capacity], timed: Collection[int]
    ) -> Survey:
        """After `offers`, for the same ranks."""
        names, links = mesh.names, dict(untimed(capacities).links)
        links.update(self.links_among(mesh, {ROOT_RANK, *timed}))
        known = [self._speeds.get(name, (_ANY_SPEED, 0.0)) for name in names]
        speeds, stalls = zip(*known, strict=True)
        return Survey(capacities, speeds, stalls, links)

    def links_among(
        self, mesh: RootMesh, ranks: Collection[int]
    ) -> Iterator[tuple[tuple[int, int], Link]]:
        """Each is timed only when it is reached."""
        for low, high in combinations(sorted(ranks), 2):
            if (pair := frozenset((mesh.names[low], mesh.names[high]))) not in self._links:
                self._links[pair] = _measure(mesh, low, high)
            yield (low, high), self._links[pair]


def _measure(mesh: RootMesh, low: int, high: int) -> Link:
    if low == ROOT_RANK:
        return mesh.measure_link(high)
    mesh.send(low, MeasureLink(high))
    return mesh.receive(low, LinkMeasured).link
