"""What kind of link a world has. Its name does not say: peer access may be NVLink or PCIe."""

from tilewire.ops.op import Machine


def spans_cards(machine: Machine) -> bool:
    return machine.hardware.ranks_per_card < machine.size and machine.hardware.arch != "cpu"


def has_slow_link(machine: Machine) -> bool:
    """Host memory, or peer access that is no faster than PCIe."""
    return machine.link == "host" or (spans_cards(machine) and machine.speeds.is_slow)
