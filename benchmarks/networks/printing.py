"""Markdown tables whose rows appear as they are measured."""


class Table:
    """Its first row brings the header, so a table without rows prints nothing."""

    def __init__(self, title="Row"):
        self.title, self.has_header = title, False

    def print(self, name, cells):
        if not self.has_header:
            print(f"\n| {self.title} | {' | '.join(cells)} |\n|---|{'---:|' * len(cells)}")
            self.has_header = True
        print(f"| {name} | {' | '.join(map(str, cells.values()))} |", flush=True)


def milliseconds(seconds):
    return f"{1e3 * seconds:.1f}"
