"""Left out: importing it says what to use instead."""

from tilewire.iris._left_out import explain

raise ImportError(explain("gluon"))
