"""Kineto's kernels: the collective that each belongs to, and the process, in a trace merged from several."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import msgspec

from tilewire.timeline.kernel_names import operation_of
from tilewire.timeline.model import Collective, Group, Interner, Kind, Label, as_int, as_label
from tilewire.timeline.readers.builder import Builder, Identity, Transfer
from tilewire.timeline.readers.host import Host

# By the names of c10::ScalarType. The others have their width in their name.
_ELEMENT_BYTES = {
    **dict.fromkeys(("Byte", "Char", "Bool", "Float4_e2m1fn_x2"), 1),
    **dict.fromkeys(("Short", "Half"), 2),
    **dict.fromkeys(("Int", "Float", "ComplexHalf"), 4),
    **dict.fromkeys(("Long", "Double", "ComplexFloat"), 8),
    "ComplexDouble": 16,
}
_MAX_GROUP_SIZE = 1 << 20
# How merging tools label a process: "rank 3", "rank_3 python", or SGLang's "[TP03] 0".
_RANK_LABEL = re.compile(r"(?i)(?<![a-z_])(?:global_)?rank[ _:=-]{0,2}(\d{1,9})|^\[TP(\d{1,9})\]")


class Args(msgspec.Struct, gc=False):
    """The arguments of an event that any reader of Chrome traces has a use for."""

    name: Any = None
    device: Any = None
    stream: Any = None
    correlation: Any = None
    rank: Any = None  # added by merging tools
    correlation_id: Any = None  # XLA's, as are the next two
    step_num: Any = None
    hlo_op: Any = None
    operator: Any = msgspec.field(default=None, name="External id")
    collective: Any = msgspec.field(default=None, name="Collective name")
    group: Any = msgspec.field(default=None, name="Process Group Name")
    group_description: Any = msgspec.field(default=None, name="Process Group Description")
    group_ranks: Any = msgspec.field(default=None, name="Process Group Ranks")
    group_size: Any = msgspec.field(default=None, name="Group size")
    elements_in: Any = msgspec.field(default=None, name="In msg nelems")
    elements_out: Any = msgspec.field(default=None, name="Out msg nelems")
    dtype: Any = None
    source: Any = msgspec.field(default=None, name="Src Rank")
    target: Any = msgspec.field(default=None, name="Dst Rank")
    sequence: Any = msgspec.field(default=None, name="Seq")


class _Source(NamedTuple):
    """All that may tell one rank's kernels from another's."""

    pid: Label
    device: Label
    rank: int | None
    host: Label
    """The process of the last host event before it in the file."""


_source = functools.lru_cache(4096)(_Source)  # quicker than making one for each kernel


class Kineto:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._sources = Interner[_Source]()
        self._kernels: Counter[_Source] = Counter()
        self._hosts: defaultdict[Label, Host] = defaultdict(Host)
        self._host: Label = None
        self._hosts_interleave = False
        self._last_operator: dict[_Source, object] = {}

    @property
    def pids(self) -> set[Label]:
        """The processes that hold a device's spans."""
        return {source.pid for source in self._sources}

    def host(self, pid: Label) -> Host:
        """The host to which an event of this process belongs. Call it for each, in the file's order."""
        if pid != self._host:
            self._hosts_interleave |= pid in self._hosts
            self._host = pid
        return self._hosts[pid]

    def add(
        self,
        pid: Label,
        tid: Label,
        name: str,
        start: int | None,
        end: int | None,
        args: Args,
        kind: Kind | None,
    ) -> None:
        device = (pid if args.device is None else as_label(args.device)) or 0
        source = _source(pid, device, None if args.rank is None else as_int(args.rank), self._host)
        self._kernels[source] += 1
        self._builder.add(
            source,
            name,
            start,
            end,
            kind=kind,
            stream=tid if args.stream is None else as_label(args.stream),
            process=1 + self._sources[source],
            correlation=as_int(args.correlation),
            transfer=None if args.collective is args.group is None else self._transfer(source, name, args),
        )

    def all_hosts(self) -> Host:
        """The file's host events, for a file of one process."""
        together = Host()
        for host in self._hosts.values():
            together.absorb(host)
        return together

    def finish(self, header: dict[str, Any], process_name: Callable[[Label], str]) -> None:
        builder = self._builder
        builder.format = "kineto"
        models = {
            as_label(entry.get("id")): str(entry.get("name") or "") or None
            for entry in _objects(header.get("deviceProperties"))
        }

        def rank_of(pid: Label) -> int | None:
            found = _RANK_LABEL.search(f"{pid} {process_name(pid)}")
            return int(found[1] or found[2]) if found else None

        ranks = {s: rank_of(s.pid) if s.rank is None else s.rank for s in self._sources}
        launchers = [pid for pid, host in self._hosts.items() if host.has_launches]
        places = {(source.pid, source.device) for source in self._sources}
        is_merged = (
            len(launchers) > 1 or len(set(ranks.values())) > 1 or len(places) > len({d for _, d in places})
        )
        # A merged trace keeps the first rank's header, if any.
        own_rank = None if is_merged else as_int(field(header.get("distributedInfo"), "rank"))
        for source, number in self._sources.items():
            rank, process = ranks[source] if own_rank is None else own_rank, None
            if is_merged:
                host = self._host_of(source, rank, launchers, rank_of)
                builder.hosts[1 + number] = self._hosts[host] if host in self._hosts else Host()
                # Files that were only joined end to end differ in nothing but their hosts.
                process = host if source.pid == source.device and host is not None else source.pid
            else:
                builder.hosts[1 + number] = builder.hosts[0]
            builder.identities[source] = Identity(source.device, rank, models.get(source.device), process)
        builder.shares_clock = not is_merged
        builder.world_size = as_int(field(header.get("distributedInfo"), "world_size"))
        self._complete_groups(_objects(field(header.get("distributedInfo"), "pg_config")))

    def _host_of(
        self,
        source: _Source,
        rank: int | None,
        launchers: list[Label],
        rank_of: Callable[[Label], int | None],
    ) -> Label:
        """The host process behind a device in a merged trace, or None if nothing tells."""
        if source.pid in self._hosts:
            return source.pid
        same_rank = [pid for pid in self._hosts if rank is not None and rank_of(pid) == rank]
        if len(same_rank) == 1:
            return same_rank[0]
        if self._hosts_interleave:
            return None
        if source.pid == source.device and source.rank is None and source.host in launchers:
            return source.host
        # A kernel can precede its own launch, and so follow another rank's: the majority decides.
        return max((s for s in self._sources if s[:3] == source[:3]), key=self._kernels.__getitem__).host

    def _transfer(self, source: _Source, name: str, args: Args) -> Transfer:
        group = None
        if args.group is not None:
            size = as_int(args.group_size)
            description = (
                None if args.group_description in (None, "undefined") else str(args.group_description)
            )
            group = Group(str(args.group), description, size, _parse_ranks(str(args.group_ranks), size))
        operation = operation_of(str(args.collective or ""))
        peer = as_int(args.source if args.target is None else args.target)
        counts = [count for count in map(as_int, (args.elements_in, args.elements_out)) if count is not None]
        width = _element_bytes(str(args.dtype))
        size = max(counts) * width if counts and width else None
        # Every kernel that one call launches repeats the call's size.
        if size and args.operator and self._last_operator.get(source) == args.operator:
            size = 0
        self._last_operator[source] = args.operator
        collective = Collective(operation_of(name) if operation == "other" else operation, group, peer)
        return Transfer(collective, size, as_int(args.sequence))

    def _complete_groups(self, configurations: Iterable[dict[str, Any]]) -> None:
        """Some calls leave out their group's ranks, and a long list is cut. The header has them whole."""
        known: defaultdict[str, set[tuple[int, ...]]] = defaultdict(set)
        for entry in configurations:
            if ranks := _parse_ranks(str(entry.get("ranks")), None):
                known[str(entry.get("pg_name"))].add(ranks)

        def collect(collective: Collective) -> Collective:
            if collective.group and collective.group.ranks:
                known[collective.group.name].add(collective.group.ranks)
            return collective

        def complete(collective: Collective) -> Collective:
            if not (group := collective.group):
                return collective
            ranks = group.ranks or (next(iter(known[group.name])) if len(known[group.name]) == 1 else None)
            size = len(ranks) if ranks else group.size
            return collective._replace(group=group._replace(ranks=ranks, size=size))

        self._builder.amend_collectives(collect)
        self._builder.amend_collectives(complete)


@functools.lru_cache(1024)
def _parse_ranks(text: str, size: int | None) -> tuple[int, ...] | None:
    """`[0, 2, 4]`, or for more than 30 ranks `[0, 2, 4, ..., 126]`, which tells only an even stride."""
    listed = tuple(int(rank) for rank in re.findall(r"\d{1,9}", text))
    if "..." not in text:
        return listed or None
    if len(listed) < 3 or listed[1] <= listed[0]:
        return None
    ranks = range(listed[0], listed[-1] + 1, listed[1] - listed[0])
    is_even = len(ranks) <= _MAX_GROUP_SIZE and (*ranks[: len(listed) - 1], *ranks[-1:]) == listed
    return tuple(ranks) if is_even and size in (None, len(ranks)) else None


def _element_bytes(dtype: str) -> int | None:
    bits = re.search(r"\d{1,3}", dtype)
    return _ELEMENT_BYTES.get(dtype) or (int(bits[0]) // 8 if bits else None)


def field(value: Any, key: str) -> Any:
    return value.get(key) if isinstance(value, dict) else None


def _objects(value: Any) -> list[dict[str, Any]]:
    return [entry for entry in value if isinstance(entry, dict)] if isinstance(value, list) else []
