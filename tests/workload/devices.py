"""Scripted GPUs that note which problems they are given."""

from tests.scripted import ScriptedRuntime


class Gpu(ScriptedRuntime):
    """`before` sees each problem first, and may wait or raise."""

    def __init__(self, before=lambda problem: None, **options):
        super().__init__(**options)
        self.before, self.problems = before, []

    def testbed(self, problem):
        self.before(problem)
        self.problems.append(problem)
        return super().testbed(problem)


def write_list(path, rows):
    path.write_text("M,N,K\n" + "".join(",".join(map(str, row)) + "\n" for row in rows))
