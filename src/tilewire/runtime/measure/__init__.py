"""The timer, tile traces, and what a world measures about its machine."""
