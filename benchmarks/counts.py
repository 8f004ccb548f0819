"""What the hooks do on a GPU's path, counted and not timed. It needs no GPU."""

from benchmarks import handoffs, launches, measures

if __name__ == "__main__":
    measures.show([*launches.run(), *handoffs.run()])
