"""The waits for a first result. A job's process imports this, so it imports nothing itself."""


def main(argv):
    from benchmarks.startup import tables

    tables.main(argv)
