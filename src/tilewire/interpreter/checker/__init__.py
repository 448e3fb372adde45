"""The race checker: vector clocks over programs, and a history of accesses that all ranks share."""
